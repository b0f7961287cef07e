"""Many mapped tasks submit the same new code at once, to an sshd with OpenSSH's default limits.

They run under a real scheduler on PostgreSQL, with a worker slot for each and no retries. A small machine
starts them one after another, so each waits before its operator runs, and all are released together. The
worker's cache and the cluster's store are empty, and 50 ms apart. Tasks are forked with the provider loaded,
as in the tests, and 200 of them need 13 GB of memory. The code is the tree of submit.py. Uploads are counted
in the tasks' logs, and bytes in the proxy.
"""

import argparse
import fcntl
import os
import tempfile
import time
from pathlib import Path

from submitting.distance import Distance
from submitting.trees import clone_tree
from watching.tables import print_targets

from harness.airflow import WarmAirflow
from harness.cluster import SlurmCluster
from harness.waiting import wait_until

OPENSSH_DEFAULTS = ("MaxStartups 10:30:100", "MaxSessions 10")
DAG = """
import fcntl
from airflow.sdk import DAG
from airflow_provider import GitCode, SlurmJobOperator

def wait_for_all(context):
    with open("{gate}", "a", buffering=1) as gate:
        print("here", file=gate)
        fcntl.flock(gate, fcntl.LOCK_SH)

with DAG(DAG_ID, max_active_tasks={size}):
    SlurmJobOperator.partial(
        task_id="job",
        conn_id="cluster",
        code=GitCode("{tree}"),
        partition="down",
        wait_for_completion=False,
        retries=0,
        pre_execute=wait_for_all,
    ).expand(command=[f"echo {{index}}" for index in range({size})])
"""
# Airflow's defaults, which the tests shorten.
CONFIG = {
    "scheduler.scheduler_health_check_threshold": 30,
    "scheduler.orphaned_tasks_check_interval": 300,
    "scheduler.task_instance_heartbeat_timeout": 300,
    # The default of 5 seconds would keep a small machine's API server busy with heartbeats alone.
    "workers.min_heartbeat_interval": 60,
}
GREEN = "SELECT count(*) FROM task_instance WHERE state = 'success' AND try_number = 1"


def run_crowd(airflow, size, tree, gate):
    """Returns the seconds from the release to the run's end."""
    with gate.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run = airflow.trigger(airflow.add_dag(DAG.format(size=size, tree=tree.path, gate=gate)))
        wait_until(lambda: gate.read_text().count("here") == size, 900, interval=1, explain=run.report)
    released = time.monotonic()
    run.wait(timeout=1800)
    return time.monotonic() - released


def count_in_logs(airflow, text):
    return sum(file.read_text().count(text) for file in airflow.home.glob("logs/dag_id=*/*/*/*/*.log"))


def measure(cluster, airflow, size, scratch):
    tree, distance = clone_tree(scratch / "tree", copies=1), Distance(cluster.port, round_trip=0.05)
    airflow.add_connection("cluster", {**cluster.connection(), "port": distance.port})
    airflow.resize_pool("default_pool", size)
    seconds = run_crowd(airflow, size, tree, scratch / "gate")

    [[green]], jobs = airflow.database.query(GREEN), len(cluster.queue())
    uploads = count_in_logs(airflow, '"Sending ')
    print(f"{size} tasks at once, with {tree}, on {os.cpu_count()} cores\n")
    print_targets(
        [
            ("Tasks green on their first try", green, size, green == size),
            ("Jobs in the queue", jobs, size, jobs == size),
            ("Uploads of the code", uploads, 1, uploads == 1),
        ]
    )
    pauses, megabytes = count_in_logs(airflow, "Waiting to submit"), distance.bytes_sent / 1e6
    print(f"{megabytes:.1f} MB sent, {cluster.logins()} logins, {pauses} pauses, {seconds:.0f} s in all.")
    if not (jobs and uploads):
        raise SystemExit("No task sent the code and submitted a job.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=200)
    size = parser.parse_args().tasks
    with (
        tempfile.TemporaryDirectory() as scratch,
        SlurmCluster(sshd_config=OPENSSH_DEFAULTS) as cluster,
        WarmAirflow(config={**CONFIG, "core.parallelism": size}) as airflow,
    ):
        measure(cluster, airflow, size, Path(scratch))


if __name__ == "__main__":
    main()
