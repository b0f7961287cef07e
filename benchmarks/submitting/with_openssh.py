"""The floor: OpenSSH and sbatch, with the tree through tar and gzip -1 if the argument is `tar`."""

import shlex
import subprocess
import sys

from submitting.forking import SBATCH, serve


def ssh(order, command):
    return shlex.join(
        ["ssh", "-i", order.key_file, "-p", str(order.port), f"{order.user}@{order.host}", command]
    )


def submit_with_tar(order):
    remote = f"cd $(mktemp -d -p {order.root}) && tar -xz && {SBATCH}"
    pipeline = f"tar -c --exclude=.git . | gzip -1 | {ssh(order, remote)}"
    subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], check=True)


def submit_without_code(order):
    subprocess.run(ssh(order, SBATCH), shell=True, check=True)


if __name__ == "__main__":
    serve(submit_with_tar if sys.argv[1:] == ["tar"] else submit_without_code)
