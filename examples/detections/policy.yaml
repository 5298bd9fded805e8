# A team's own detections on top of the default ones. See them with:
#   zariba detections --policy examples/detections/policy.yaml
version: 1
extends: [builtin:dev, builtin:npm]
detections: [team-rules.yaml]
respond: {high: isolate, critical: freeze}
