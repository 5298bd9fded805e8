# yaml-language-server: $schema=../schema/policy.schema.json
#
# Your toolchains, your git identity and lasting caches, with no network. `make run` uses this.
version: 1
extends: [builtin:dev]
