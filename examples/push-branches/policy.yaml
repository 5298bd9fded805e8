# yaml-language-server: $schema=../../schema/policy.schema.json
#
# The agent may push to branches under agent/ of one repository, and may delete nothing.
# Change the repository here and the branches in push.rego. With GITHUB_TOKEN set:
#
#   zariba policy test examples/push-branches/policy.yaml examples/push-branches/cases.yaml
#   zariba run --policy examples/push-branches/policy.yaml -- \
#     sh -c 'git push https://x:$GITHUB_TOKEN@github.com/acme/app.git HEAD:agent/fix'
#
# Rego sees only pushes over HTTP. This policy holds because it leaves the other ways to change
# a ref closed: SSH, and every write to the forge's REST and GraphQL APIs.
version: 1
extends: [builtin:dev, builtin:github]
network:
  allow:
    - {host: github.com, protocol: https, methods: [POST], paths: [/acme/app.git/git-receive-pack, /acme/app/git-receive-pack]}
  deny:
    - {protocol: ssh}
secrets:
  GITHUB_TOKEN: {from: "env:GITHUB_TOKEN", hosts: [github.com]}
rego: [push.rego]
