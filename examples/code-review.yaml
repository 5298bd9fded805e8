# yaml-language-server: $schema=../schema/policy.schema.json
#
# An agent that reads this project and comments on one repository's pull requests.
version: 1
extends: [builtin:openai]
limits: {cpu: 2, memory: 2GiB, processes: 512, time: 30m}
env: [CI, "LOG_LEVEL=debug"]
files:
  workspace: read
network:
  allow:
    - host: api.github.com
      protocol: https
      methods: [GET]
      paths: ["/repos/acme/app/**"]
    - host: api.github.com
      protocol: https
      methods: [POST]
      paths: ["/repos/acme/app/issues/*/comments", "/repos/acme/app/pulls/*/comments"]
      binaries: [gh]
secrets:
  GITHUB_TOKEN: {from: "env:GITHUB_TOKEN", hosts: [api.github.com]}
  OPENAI_API_KEY: {from: "env:OPENAI_API_KEY", hosts: [api.openai.com]}
