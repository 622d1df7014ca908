#!/bin/sh
# Packs a built command for TARGET into OUT, with its checksum, completions and manual page.
# Usage: package.sh COMMAND TARGET OUT
set -eu
command=$1 archive=spillway-$2.tar.gz out=$3
root=$(dirname "$0")/../..
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

share=$stage/share
mkdir -p "$out" "$stage/bin" "$share/doc/spillway" "$share/man/man1" "$share/zsh/site-functions" \
  "$share/bash-completion/completions" "$share/fish/vendor_completions.d"
cp "$command" "$stage/bin/"
cp -R "$root/LICENSE" "$root/README.md" "$root/ARCHITECTURE.md" "$root/docs" "$share/doc/spillway/"
"$command" manual >"$share/man/man1/spillway.1"
"$command" completions bash >"$share/bash-completion/completions/spillway"
"$command" completions zsh >"$share/zsh/site-functions/_spillway"
"$command" completions fish >"$share/fish/vendor_completions.d/spillway.fish"

tar -czf - -C "$stage" bin share >"$out/$archive"
cd "$out"
{ sha256sum "$archive" 2>/dev/null || shasum -a 256 "$archive"; } >"$archive.sha256"
