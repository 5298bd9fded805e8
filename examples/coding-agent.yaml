# yaml-language-server: $schema=../schema/policy.schema.json
#
# The Codex CLI edits this project, installs packages and reads GitHub, but cannot publish or push.
# With OPENAI_API_KEY set:
#
#   zariba run --policy examples/coding-agent.yaml -- codex exec --sandbox danger-full-access "Fix the failing test"
#
# That flag turns off Codex's own sandbox, which cannot start inside this one.
#
# Codex's calls to chatgpt.com are denied, which delays its start. These flags for codex skip them:
#
#   --disable api_key_model_discovery --disable plugins -c analytics.enabled=false
#
# With some models Codex asks OpenAI to search the web, which is egress and is denied. Turn that off with
# -c 'web_search="disabled"', or allow it here with: models: {provider_tools: [web_search]}
#
# For an agent that calls Anthropic's models, extend builtin:anthropic instead of builtin:openai,
# and bind ANTHROPIC_API_KEY to api.anthropic.com.
version: 1
extends: [builtin:dev, builtin:openai, builtin:github, builtin:npm, builtin:pypi, builtin:go]
limits: {time: 2h}
files:
  deny: ["**/*.tfstate", "**/*.tfvars"]
processes:
  deny: [nc, ncat, socat, ssh]
secrets:
  CODEX_API_KEY: {from: "env:OPENAI_API_KEY", hosts: [api.openai.com]}
