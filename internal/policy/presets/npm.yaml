# Install and audit packages with npm, pnpm, Yarn or Bun. Publishing stays closed.
version: 1
network:
  allow:
    - {host: registry.npmjs.org, protocol: https, methods: [GET, HEAD]}
    - {host: registry.npmjs.org, protocol: https, methods: [POST], paths: &audit [
        /-/npm/v1/security/advisories/bulk, /-/npm/v1/security/audits, /-/npm/v1/security/audits/quick]}
    - {host: registry.yarnpkg.com, protocol: https, methods: [GET, HEAD]}
    - {host: registry.yarnpkg.com, protocol: https, methods: [POST], paths: *audit}
