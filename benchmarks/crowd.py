"""Many tasks submit the same new code at once, to an sshd with OpenSSH's default limits.

Each task is a process of its own, with its own login, that takes the provider's lifecycle as far as a worker
does before it defers. All are released together, on one worker with an empty cache, 50 ms from a cluster with
an empty store. A task that is told to pause does so and goes on, as it would in Airflow. There is no Airflow
here: a small machine cannot start 200 of its tasks at the same moment, so they would come one after another.
The code is the tree of submit.py. Uploads are counted in the tasks' logs, and bytes in the proxy.
"""

import argparse
import logging.handlers
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from submitting.distance import Distance
from submitting.launchers import order_for
from submitting.trees import clone_tree
from submitting.with_provider import new_task

from airflow_provider import GitCode
from airflow_provider.lifecycle.steps import Pause
from harness.cluster import SlurmCluster

OPENSSH_DEFAULTS = ("MaxStartups 10:30:100", "MaxSessions 10")
FORK = multiprocessing.get_context("fork")


def run_task(order, start, reports):
    log = logging.handlers.BufferingHandler(capacity=100_000)
    logging.basicConfig(level=logging.INFO, handlers=[log], force=True)
    task, pauses = new_task(order), 0
    start.wait()
    while isinstance(step := task.start("true", code=GitCode(order.repository)), Pause):
        pauses += 1
        time.sleep(step.seconds)
    uploads = sum(record.getMessage().startswith("Sending ") for record in log.buffer)
    reports.put(Counter(jobs=bool(task.job.job_id), uploads=uploads, pauses=pauses))


def run_crowd(size, order):
    """Returns the sum of the tasks' reports, and the seconds until the last one."""
    start, reports = FORK.Barrier(size + 1), FORK.Queue()
    tasks = [FORK.Process(target=run_task, args=(order, start, reports), daemon=True) for _ in range(size)]
    for task in tasks:
        task.start()
    start.wait()
    started = time.perf_counter()
    total = Counter()
    while any(task.is_alive() for task in tasks) or not reports.empty():
        while not reports.empty():
            total += reports.get()
        time.sleep(0.1)
    return total, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=200)
    size = parser.parse_args().tasks
    with tempfile.TemporaryDirectory() as scratch, SlurmCluster(sshd_config=OPENSSH_DEFAULTS) as cluster:
        tree, distance = clone_tree(Path(scratch, "tree"), copies=1), Distance(cluster.port, round_trip=0.05)
        os.environ["XDG_CACHE_HOME"] = scratch
        order = order_for(cluster, distance.port, cluster.new_root_dir(), tree, scratch)
        total, seconds = run_crowd(size, SimpleNamespace(**order))
        queued, logins = len(cluster.queue()), cluster.logins()
    print(f"{size} tasks at once, with {tree}, on {os.cpu_count()} cores\n")
    print("| Figure | Measured | Target | |\n|---|--:|--:|---|")
    for figure, measured, target in (
        ("Tasks that failed", size - total["jobs"], 0),
        ("Jobs in the queue", queued, size),
        ("Uploads of the code", total["uploads"], 1),
    ):
        print(f"| {figure} | {measured} | {target} | {'met' if measured == target else 'missed'} |")
    print(f"| MB sent by all | {distance.bytes_sent / 1e6:.1f} | | |")
    print(f"| Logins | {logins} | | |")
    print(f"| Pauses after being turned away | {total['pauses']} | | |")
    print(f"| Seconds until the last job | {seconds:.0f} | | |")
    if not (queued and total["uploads"]):
        raise SystemExit("No task sent the code and submitted a job.")


if __name__ == "__main__":
    main()
