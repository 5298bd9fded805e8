version: 1
files: {deny: [private], sensitive: [customers]}
processes: {deny: [sh]}
network:
  allow:
    - {host: api.test}
    - {host: model.test, trusted: true}
    - {host: git.test, binaries: [git]}
    - {host: db.test, protocol: tcp, port: 5432}
  ask: [{host: api.test, methods: [PUT]}]
  deny: [{host: api.test, methods: [DELETE]}]
mcp: {deny: ["drop_*"]}
respond: {high: block}
rego: [rules.rego]
