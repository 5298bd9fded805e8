# yaml-language-server: $schema=../schema/policy.schema.json
#
# An agent that edits this project, installs packages and reads GitHub, but cannot publish or push.
#   zariba run --policy examples/coding-agent.yaml -- claude
version: 1
extends: [builtin:dev, builtin:anthropic, builtin:github, builtin:npm, builtin:pypi, builtin:go]
limits: {time: 2h}
files:
  deny: ["**/*.tfstate", "**/*.tfvars"]
processes:
  deny: [nc, ncat, socat, ssh]
secrets:
  ANTHROPIC_API_KEY: {from: "env:ANTHROPIC_API_KEY", hosts: [api.anthropic.com]}
