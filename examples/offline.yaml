# yaml-language-server: $schema=../schema/policy.schema.json
#
# Untrusted code with no network and no view of the current folder.
version: 1
limits: {cpu: 1, memory: 512MiB, disk: 1GiB, processes: 128, time: 5m}
files:
  workspace: none
