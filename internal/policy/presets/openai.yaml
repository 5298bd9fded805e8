# Call OpenAI's models. Add the key with --secret OPENAI_API_KEY@api.openai.com.
version: 1
network:
  allow:
    - host: api.openai.com
      protocol: https
      methods: [POST]
      paths: ["/v1/responses/**", /v1/chat/completions, /v1/embeddings]
    - {host: api.openai.com, protocol: https, methods: [GET], paths: ["/v1/models/**", "/v1/responses/**"]}
    # The Responses API also runs over a WebSocket, which Codex tries first.
    - {host: api.openai.com, protocol: https, methods: [GET], paths: [/v1/responses], upgrade: [websocket]}
