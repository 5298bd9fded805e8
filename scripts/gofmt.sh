#!/bin/sh
# Fails if a Go file is not formatted. Fetched tools are not ours to check.
set -eu
unformatted=$(find . -path './.*' -prune -o -name '*.go' -exec "$(go env GOROOT)/bin/gofmt" -l {} +)
if [ -n "$unformatted" ]; then
	printf 'run gofmt -w on:\n%s\n' "$unformatted" >&2
	exit 1
fi
