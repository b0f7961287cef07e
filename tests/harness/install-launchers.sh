#!/bin/sh
# Install Open MPI, with the PMIx library that Slurm loads, and its Python bindings. None has a service.
set -eu

! dpkg-query -W -f '${db:Status-Status}' python3-mpi4py 2>/dev/null | grep -qx installed || exit 0
if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
    echo "Not root on Debian, so tests that need Open MPI and mpi4py skip unless those are installed." >&2
    exit 0
fi

export DEBIAN_FRONTEND=noninteractive
install() { apt-get install -y -qq --no-install-recommends openmpi-bin python3-mpi4py </dev/null; }
install || { apt-get update -qq </dev/null && install; }
