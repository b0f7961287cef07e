#!/bin/bash
# `make stack-test`: build and run docker-compose.yml with Podman, where no image can be pulled.
# GPUJOBS_STACK_DIR names a directory that keeps the tools and images for the next run.
set -euo pipefail
cd "$(dirname "$0")/../.."

fetch_tools() {
    # Unpacked, not installed: with netavark on the machine, every other Podman would switch to it.
    mkdir -p "$work/debs"
    (cd "$work/debs" && apt-get download -qq aardvark-dns debootstrap netavark 2>&1)
    for deb in "$work"/debs/*.deb; do dpkg --extract "$deb" "$work/tools"; done
    MAMBA_ROOT_PREFIX=$work/mamba micromamba create --yes --quiet --prefix "$work/compose" \
        --override-channels --channel conda-forge docker-compose
}

configure_podman() {
    cat >"$CONTAINERS_CONF" <<EOF
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
helper_binaries_dir = ["$work/tools/usr/lib/podman"]
[network]
network_backend = "netavark"
network_config_dir = "$work/networks"
EOF
    printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "/run/storage"\n' "$work/graph" \
        >"$CONTAINERS_STORAGE_CONF"
}

# Debian 12, with this machine's way to apt's and pip's packages.
make_base_image() {
    local root=$work/root mirror index
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    DEBOOTSTRAP_DIR=$work/tools/usr/share/debootstrap "$work/tools/usr/sbin/debootstrap" \
        --variant=minbase bookworm "$root" "$mirror" >"$work/debootstrap.log"
    rm "$root"/etc/apt/sources.list "$root"/var/cache/apt/archives/*.deb
    cp -rL /etc/apt/. "$root/etc/apt"
    cp -rL /usr/share/keyrings/. "$root/usr/share/keyrings"
    cp -L "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/machine-ca.crt"
    echo 'Acquire::https::CaInfo "/etc/machine-ca.crt";' >"$root/etc/apt/apt.conf.d/machine-ca"
    printf '[global]\ncert = /etc/machine-ca.crt\ntimeout = %s\n' "${PIP_DEFAULT_TIMEOUT:-60}" >"$root/etc/pip.conf"
    if index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null)}; then
        echo "index-url = $index" >>"$root/etc/pip.conf"
    fi
    # As in Debian's own images: start no service on install, and do not wait for the disk.
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
    tar -C "$root" -cf "$work/base.tar" .
    podman import --quiet --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        "$work/base.tar" "$BASE_IMAGE"
    rm -r "$root" "$work/base.tar"
}

start_podman() {
    mount -t tmpfs tmpfs /run
    podman system service --time=0 "$DOCKER_HOST" &
    until [ -S "${DOCKER_HOST#unix://}" ]; do kill -0 $! && sleep 0.2 || exit; done
}

build() {
    start_podman
    podman image exists "$BASE_IMAGE" || make_base_image
    DOCKER_BUILDKIT=0 docker-compose build
}

take_down() {
    docker-compose --progress quiet down --volumes --timeout 1
}

check() {
    ip link set lo up
    # No name server is in reach, and each look-up that was passed on would wait for one.
    export AARDVARK_NO_PROXY=1
    start_podman
    take_down
    trap take_down EXIT
    # Podman leaves health checks to systemd, which is not here.
    while sleep 3; do
        podman ps --quiet --filter health=starting | xargs -r -n1 podman healthcheck run || true
    done &>/dev/null &
    PYTHONPATH=tests .venv/bin/python tests/stack/check.py || { docker-compose logs --tail 40; exit 1; }
}

# Each stage has namespaces of its own, so its processes, mounts and firewall rules end with it.
stage() {
    local name=$1 start=$SECONDS
    shift
    unshare --mount-proc --pid --kill-child "$@" tests/stack/run.sh "$name"
    echo "The $name took $((SECONDS - start)) s."
}

clean_up() {
    # Podman never removes the cgroup of its container monitors. One that is in use stays.
    rmdir /sys/fs/cgroup/conmon /sys/fs/cgroup/*/conmon 2>/dev/null || true
    [ -n "$keep" ] || rm -rf "$work"
}

if [ $# = 1 ]; then
    work=$GPUJOBS_STACK_DIR
    "$1"
    exit
fi

if [ "$(id -u)" != 0 ] || ! hash podman runc micromamba ip iptables; then
    echo "The stack test needs root on Debian 12, with podman, runc, iproute2, iptables and micromamba." >&2
    exit 1
fi

work=${GPUJOBS_STACK_DIR:-$(mktemp -d /var/tmp/gpujobs-stack-XXXXXX)}
keep=${GPUJOBS_STACK_DIR:-}
trap clean_up EXIT
export GPUJOBS_STACK_DIR=$work CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
export DOCKER_HOST=unix:///run/podman.sock DOCKER_CONFIG=$work/docker DISABLE_HC_SYSTEMD=true
export BASE_IMAGE=localhost/debootstrap:12 PATH=$work/compose/bin:$PATH
export COMPOSE_FILE=docker-compose.yml:tests/stack/override.yml AIRFLOW_PORT=8080

[ -d "$work/compose" ] || fetch_tools
configure_podman
stage build
stage check --net
