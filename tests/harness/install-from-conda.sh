#!/bin/sh
# Install a program that the tests run and Debian 12 has no package of. Arguments: package, version, program.
set -eu

package=$1 version=$2 program=$3
cache=/var/tmp/gpujobs-test
prefix=$cache/$package

[ ! -x "$prefix/bin/$program" ] || exit 0
if ! command -v micromamba >/dev/null; then
    echo "No micromamba, so tests that need $package will skip." >&2
    exit 0
fi

mkdir -p "$cache"
if [ "$(stat -c %u "$cache")" != "$(id -u)" ]; then
    echo "$cache belongs to another user, so tests that need $package will skip." >&2
    exit 0
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$package=$version"
