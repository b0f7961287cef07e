"""`make bench`: what a submit costs, beside plain ssh, tar and sbatch. See docs/performance.md."""

import argparse
import os
import shlex
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from airflow_provider import GitCode
from airflow_provider.backends.containers.settings import ContainerSettings
from airflow_provider.backends.rundir.backend import Roots
from airflow_provider.backends.shell.ssh import SshShell
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.backends.slurm.backend import SlurmBackend
from airflow_provider.backends.slurm.settings import SlurmSettings
from harness.cluster import SlurmCluster
from harness.host import Task
from harness.machine import run

# Jobs pend there, so that none of them competes with the next measurement.
PARTITION = "down"
SBATCH = f"sbatch --partition={PARTITION} --wrap=true"
EDITED_FILE = "nn/modules/linear.py"


@dataclass(frozen=True)
class Cost:
    seconds: float
    logins: int
    calls: int
    file_bytes: int
    disk_bytes: int


class CountingShell(SshShell):
    calls = 0

    def run(self, *arguments, **options):
        self.calls += 1
        return super().run(*arguments, **options)


def git(repository, *arguments):
    run("git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", *arguments, cwd=repository)


def make_repository(repository):
    sources = [file for file in metadata.files("torch") if file.parts[0] == "torch" and file.suffix == ".py"]
    for file in sources:
        target = repository.joinpath(*file.parts[1:])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.locate(), target)
    git(repository, "init")
    git(repository, "add", ".")
    git(repository, "commit", "--message=Add the tree")
    size = sum(file.locate().stat().st_size for file in sources)
    print(f"The .py files of torch {metadata.version('torch')}: {len(sources):,} files, {size / 1e6:.1f} MB")


def edit_one_line(repository):
    with (repository / EDITED_FILE).open("a") as file:
        file.write("# One more line.\n")
    git(repository, "commit", "--all", "--message=Edit a line")


def stored(root):
    """Bytes in files, with hard links counted once, and bytes on disk."""
    files = (path.lstat() for path in root.rglob("*") if not path.is_dir())
    file_bytes = sum({status.st_ino: status.st_size for status in files}.values())
    return file_bytes, int(run("du", "--summarize", "--block-size=1", root).stdout.split()[0])


def measure(cluster, root, submit):
    """`submit` returns how many shell calls it made."""
    os.sync()
    before, logins = stored(root), cluster.logins()
    start = time.perf_counter()
    calls = submit()
    seconds = time.perf_counter() - start
    growth = (new - old for new, old in zip(stored(root), before, strict=True))
    return Cost(seconds, cluster.logins() - logins, calls, *growth)


def submit_with_provider(cluster, root, repository):
    extras = {"key_file": cluster.key_file, "host_key": cluster.host_key}
    shell = CountingShell(SshSettings.from_fields(cluster.host, cluster.port, cluster.user, None, extras))
    backend = SlurmBackend(shell, Roots(str(root)), SlurmSettings(partition=PARTITION), ContainerSettings())
    Task(backend).start("true", code=GitCode(repository))
    # Each Airflow task is a new process, so each must log in.
    shell.close()
    return shell.calls


def submit_with_tar(cluster, root, repository):
    remote = f"cd $(mktemp -d -p {root}) && tar -xz && {SBATCH}"
    pipeline = f"tar -c --exclude=.git . | gzip -1 | {shlex.join([*cluster.sshd.ssh_command, remote])}"
    run("bash", "-o", "pipefail", "-c", pipeline, cwd=repository)
    return 1


def submit_without_code(cluster):
    run(*cluster.sshd.ssh_command, SBATCH)
    return 1


def one_round(cluster, repository):
    root = cluster.new_root_dir()
    ours = partial(submit_with_provider, cluster, root, repository)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        yield "Cold", measure(cluster, root, ours)
        yield "Warm", measure(cluster, root, ours)
        edit_one_line(repository)
        yield "One line edited", measure(cluster, root, ours)
    yield "ssh, tar and sbatch", measure(cluster, root, partial(submit_with_tar, cluster, root, repository))
    yield "ssh and sbatch, no code", measure(cluster, root, partial(submit_without_code, cluster))


def median(costs):
    return Cost(*map(statistics.median_low, zip(*map(astuple, costs), strict=True)))


def print_table(results):
    cold = median(results["Cold"])
    print("\n| Submit | Seconds (range) | Logins | Shell calls | File bytes added | `du` added |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, costs in results.items():
        cost, times = median(costs), [each.seconds for each in costs]
        print(
            f"| {name} | {cost.seconds:.2f} ({min(times):.2f} to {max(times):.2f}) "
            f"| {cost.logins} | {cost.calls} "
            f"| {cost.file_bytes / 1e6:.2f} MB ({cost.file_bytes / cold.file_bytes:.2%}) "
            f"| {cost.disk_bytes / 1e6:.2f} MB ({cost.disk_bytes / cold.disk_bytes:.1%}) |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, SlurmCluster() as cluster:
        repository = Path(scratch)
        make_repository(repository)
        for _ in range(rounds):
            for name, cost in one_round(cluster, repository):
                results[name].append(cost)
        # A submit that meets an outage returns too, and would look fast.
        if (queued := len(cluster.queue())) != rounds * len(results):
            raise SystemExit(f"Only {queued} of {rounds * len(results)} submits made a job.")
    print(f"Medians of {rounds} rounds, on {os.cpu_count()} cores with a load of {os.getloadavg()[0]:.1f}")
    print_table(results)


if __name__ == "__main__":
    main()
