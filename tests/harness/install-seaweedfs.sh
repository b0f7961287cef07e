#!/bin/sh
# Install the S3 server that the tests run. Debian has no package of it.
set -eu

cache=/var/tmp/gpujobs-test
prefix=$cache/seaweedfs

[ ! -x "$prefix/bin/weed" ] || exit 0
if ! command -v micromamba >/dev/null; then
    echo "No micromamba, so tests that need an S3 server will skip." >&2
    exit 0
fi

mkdir -p "$cache"
if [ "$(stat -c %u "$cache")" != "$(id -u)" ]; then
    echo "$cache belongs to another user, so tests that need an S3 server will skip." >&2
    exit 0
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge seaweedfs=4.18
