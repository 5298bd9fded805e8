# Clone, fetch, download and read the REST API. Pushing and GraphQL stay closed.
version: 1
network:
  allow:
    - {host: github.com, protocol: https, methods: [GET, HEAD]}
    - {host: github.com, protocol: https, methods: [POST], paths: ["/*/*/git-upload-pack"]}
    - {host: api.github.com, protocol: https, methods: [GET, HEAD]}
    - {host: codeload.github.com, protocol: https, methods: [GET, HEAD]}
    - {host: raw.githubusercontent.com, protocol: https, methods: [GET, HEAD]}
    - {host: objects.githubusercontent.com, protocol: https, methods: [GET, HEAD]}
    - {host: release-assets.githubusercontent.com, protocol: https, methods: [GET, HEAD]}
