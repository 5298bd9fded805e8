#!/bin/sh
# Runs each fuzz target for a bounded time. Usage: scripts/fuzz.sh TIME PACKAGE...
set -eu
time=$1
shift
listing=$(go test -list '^Fuzz' "$@") || { echo "$listing" >&2 && exit 1; }

# The listing gives a package's targets, then "ok PACKAGE".
status=0 targets=
while read -r first package _; do
	case $first in
	Fuzz*) targets="$targets $first" ;;
	ok)
		for target in $targets; do
			echo "$package: $target"
			go test -run '^$' -fuzz "^$target\$" -fuzztime "$time" "$package" </dev/null || status=1
		done
		targets=
		;;
	esac
done <<END
$listing
END
exit $status
