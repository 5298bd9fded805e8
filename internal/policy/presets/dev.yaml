# Bring the user's toolchains and git identity, and keep caches between runs. It opens no host.
version: 1
dev: {toolchains: true, git_identity: true, caches: true}
