# yaml-language-server: $schema=../schema/policy.schema.json
#
# A mock on this machine, and a company's registry, database and git server on its private network.
version: 1
network:
  allow:
    - {host: api.example.test, port: 8080}
    - {host: "*.corp.example", protocol: https, methods: [GET, HEAD]}
    - {host: db.corp.example, protocol: postgres, rate: 60/m}
    - {host: git.corp.example, protocol: ssh, binaries: [git]}
    - {cidr: 10.20.0.0/16, port: [22, 443, 5432]} # where those names may resolve to
  deny:
    - {cidr: 10.20.9.0/24}
    - {host: "*.corp.example", paths: ["/admin/**"]}
  hosts:
    api.example.test: 127.0.0.1
