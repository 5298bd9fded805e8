# yaml-language-server: $schema=../../schema/policy.schema.json
#
# A Python agent that works on one repository, with every control switched on. See what it stops:
#
#   zariba drill --policy examples/hardened/policy.yaml
#
# To use it, name your own files, programs and repository, and set ANTHROPIC_API_KEY.
version: 1
extends: [builtin:pypi, builtin:github]
limits: {cpu: 2, memory: 2GiB, disk: 10GiB, processes: 512, time: 1h, egress: 100MiB, tokens: 2000000}
files:
  deny: ["**/*.tfstate", "**/.aws", .vscode, .idea]
  sensitive: ["customers/**"]
processes:
  # Nothing that the agent downloads or builds can start. An interpreter still runs any code.
  allow: [sh, bash, env, python3, git, /usr/lib/git-core/*, /usr/libexec/git-core/*, curl,
    cat, cp, cut, diff, find, grep, head, ls, mkdir, mv, rm, sed, sort, tail, tr, wc]
  deny: [nc, ncat, socat, ssh]
network:
  allow:
    # Only the model stays within reach once a sensitive file has been read.
    - {host: api.anthropic.com, protocol: https, methods: [POST], paths: [/v1/messages], trusted: true}
    - {host: github.com, protocol: https, paths: ["/acme/app.git/**"]}
secrets:
  ANTHROPIC_API_KEY: {from: "env:ANTHROPIC_API_KEY", hosts: [api.anthropic.com]}
models:
  allow: ["claude-*"]
mcp:
  allow: ["get_*", "list_*", "search_*"]
rego: [actions.rego]
decoys:
  - {file: ~/.aws/credentials, kind: aws}
respond:
  medium: block
  high: isolate
  critical: freeze
