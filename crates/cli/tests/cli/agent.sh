#!/bin/sh
# Stands in for a coding agent: prints what it was given, then exits with the status that it reads.
echo "agent starts" >&2
trap 'echo interrupted; interrupted=1' INT
/usr/bin/env
for word in "$@"; do printf 'argument=%s\n' "$word"; done
echo ready
until read -r status; do
  [ -n "$interrupted" ] || exit 99
  interrupted=
done
echo "agent ends" >&2
exit "$status"
