#!/bin/sh
# Install Open MPI, with the PMIx library that Slurm loads, and its Python bindings. None has a service.
set -eu

packages="openmpi-bin libpmix-dev python3-mpi4py iproute2"
# shellcheck disable=SC2086 # One word for each package.
[ "$(dpkg-query -W -f '${db:Status-Status}\n' $packages 2>/dev/null | grep -cx installed)" != 4 ] || exit 0
if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
    echo "Not root on Debian, so tests that need Open MPI and mpi4py skip unless those are installed." >&2
    exit 0
fi

export DEBIAN_FRONTEND=noninteractive
# shellcheck disable=SC2086
install() { apt-get install -y -qq --no-install-recommends $packages </dev/null; }
install || { apt-get update -qq </dev/null && install; }
