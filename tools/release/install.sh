#!/bin/sh
# Installs Spillway on Linux or macOS, into SPILLWAY_PREFIX or else ~/.local.
# SPILLWAY_RELEASE is the URL of a release's files. The copy in a release knows its own.
set -eu

fail() {
  echo "error: $1" >&2
  exit 1
}

# In a function, so that a download of this script that breaks off runs nothing.
install_spillway() {
  release=${SPILLWAY_RELEASE:-@RELEASE@} prefix=${SPILLWAY_PREFIX:-$HOME/.local}
  case $release in @*) fail "set SPILLWAY_RELEASE to the URL of a release's files." ;; esac
  case $(uname -sm) in
    "Linux x86_64") target=x86_64-unknown-linux-gnu ;;
    "Linux aarch64") target=aarch64-unknown-linux-gnu ;;
    "Darwin arm64") target=aarch64-apple-darwin ;;
    *) fail "there is no build for $(uname -sm). Build it with cargo install." ;;
  esac
  archive=spillway-$target.tar.gz
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
  for name in "$archive" "$archive.sha256"; do
    curl --fail --silent --show-error --location --retry 3 --output "$stage/$name" "$release/$name" ||
      fail "cannot download $release/$name. Check the connection, and that curl is installed."
  done
  found=$(sha256sum "$stage/$archive" 2>/dev/null || shasum -a 256 "$stage/$archive")
  listed=$(cat "$stage/$archive.sha256")
  [ "${found%% *}" = "${listed%% *}" ] || fail "$archive has the wrong checksum. Try again."

  tar -xzf "$stage/$archive" -C "$stage"
  mkdir -p "$prefix/bin"
  cp "$stage/bin/spillway" "$prefix/bin/spillway.new"
  version=$("$prefix/bin/spillway.new" --version) || {
    rm "$prefix/bin/spillway.new"
    fail "this build does not run here. Build it with cargo install."
  }
  # A server that is running keeps the old file.
  mv "$prefix/bin/spillway.new" "$prefix/bin/spillway"
  cp -R "$stage/share" "$prefix/"
  echo "Installed $version in $prefix/bin. Try: spillway doctor"
  case :$PATH: in *:"$prefix/bin":*) ;; *) echo "Add $prefix/bin to your PATH first." ;; esac
}

install_spillway
