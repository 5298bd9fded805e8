# Call Anthropic's models. Add the key with --secret ANTHROPIC_API_KEY@api.anthropic.com.
version: 1
network:
  allow:
    - {host: api.anthropic.com, protocol: https, methods: [POST], paths: [/v1/messages, /v1/messages/count_tokens]}
    - {host: api.anthropic.com, protocol: https, methods: [GET, HEAD], paths: ["/v1/models/**", /api/hello]}
