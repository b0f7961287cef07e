#!/bin/sh
# Install the Apptainer that the tests run. Debian 12 has no package of it.
set -eu

cache=/var/tmp/gpujobs-test
prefix=$cache/apptainer

[ ! -x "$prefix/bin/apptainer" ] || exit 0
if ! command -v micromamba >/dev/null; then
    echo "No micromamba, so tests that need Apptainer will skip." >&2
    exit 0
fi

mkdir -p "$cache"
if [ "$(stat -c %u "$cache")" != "$(id -u)" ]; then
    echo "$cache belongs to another user, so tests that need Apptainer will skip." >&2
    exit 0
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge apptainer=1.4.5
