#!/bin/sh
# Runs the command line in $ZARIBA_RUN_CMD, or else a shell, in a sandbox.
set -eu
line=${ZARIBA_RUN_CMD:-}
unset ZARIBA_RUN_CMD

case $line in
'')
	set -- sh
	[ ! -x /bin/bash ] || set -- bash
	;;
*[!A-Za-z0-9\ _./:=,@%+\"\'-]*)
	# Expansions, pipes and lists are for the sandbox's shell, never this one.
	set -- sh -c "$line"
	;;
*)
	# Only words and quotes. Naming the program itself brings its installation along.
	eval "set -- $line"
	case $(command -v -- "${1:-}" || true) in
	*/*) ;;
	*) set -- sh -c "$line" ;; # a builtin or an assignment
	esac
	;;
esac
exec bin/zariba run --policy examples/dev.yaml -- "$@"
