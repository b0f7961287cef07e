"""100 deferred tasks through a real scheduler, on PostgreSQL, with two triggerers.

One mapped `SlurmJobOperator` runs on the test cluster, at the default poll interval and with no retries. Each
job prints a line and waits until all the tasks are deferred and relay their logs, so all are in flight at
once. Tasks are forked with the provider loaded, as in the tests, which saves time and changes no count.

Jobs are counted in Slurm's accounting, and logins in sshd's log. A task logs in once to submit and once to
collect. Which triggerer relayed a job's line is read from the name of its log file. Each has the capacity
for 60% of the tasks.
"""

import argparse
import fcntl
import math
import time
from collections import Counter

from watching.tables import print_targets

from harness.airflow import WarmAirflow
from harness.cluster import SlurmCluster
from harness.waiting import wait_until

DAG = """
from airflow.sdk import DAG
from airflow_provider import SlurmJobOperator

with DAG(DAG_ID, max_active_tasks={count}):
    SlurmJobOperator.partial(task_id="job", conn_id="cluster", retries=0).expand(
        command=[f"echo job {{index}} is up; flock --shared {gate} true" for index in range({count})]
    )
"""
# A triggerer takes new triggers whenever it wakes, so the busier of two would take nearly all.
CAPACITY_SHARE = 0.6
STATES = "SELECT state, count(*) FROM task_instance WHERE try_number <= 1 GROUP BY state"


def relayed_by(airflow):
    """By triggerer, how many jobs' lines it has relayed."""
    files = airflow.home.glob("logs/dag_id=*/*/task_id=job/*/*.trigger.*.log")
    return Counter(file.suffixes[-2] for file in files if " is up" in file.read_text())


def wait_until_all_relay(airflow, run, count):
    def all_relay():
        if "failed" in (states := dict(airflow.database.query(STATES))):
            raise SystemExit(f"The tasks are {states}.\n{run.report()}")
        return states == {"deferred": count} and relayed_by(airflow).total() >= count

    wait_until(all_relay, 1200, interval=1, explain=lambda: airflow.database.query(STATES))


def measure(cluster, airflow, count):
    gate = cluster.new_root_dir() / "gate"
    with gate.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        dag_id = airflow.add_dag(DAG.format(count=count, gate=gate))
        began, run = time.monotonic(), airflow.trigger(dag_id)
        wait_until_all_relay(airflow, run, count)
        to_defer, logins_to_defer = time.monotonic() - began, cluster.logins()
    run.wait(timeout=1200)
    to_finish = time.monotonic() - began - to_defer

    green = dict(airflow.database.query(STATES)).get("success", 0)
    wait_until(lambda: all(job.end for job in cluster.jobs()), interval=1)
    jobs = cluster.jobs()
    tasks = {job.name.rpartition("-")[0] for job in jobs if job.state == "COMPLETED"}
    shares, logins = sorted(relayed_by(airflow).values()), cluster.logins()
    print_targets(
        [
            ("Tasks green on their first try", green, count, green == count),
            (
                "Slurm jobs (tasks with one)",
                f"{len(jobs)} ({len(tasks)})",
                count,
                len(jobs) == len(tasks) == count,
            ),
            ("Tasks of each triggerer", " and ".join(map(str, shares)), "both used", len(shares) == 2),
            ("SSH logins until all wait", logins_to_defer, count + 2, logins_to_defer <= count + 2),
            ("SSH logins in all", logins, 2 * count + 2, logins <= 2 * count + 2),
        ]
    )
    print(f"{to_defer:.0f} s until all waited, and {to_finish:.0f} s from their release to the run's end.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=100)
    count = parser.parse_args().tasks
    airflow = WarmAirflow(config={"triggerer.capacity": math.ceil(count * CAPACITY_SHARE)})
    with SlurmCluster() as cluster, airflow:
        airflow.start_component("triggerer_2")
        airflow.add_connection("cluster", cluster.connection())
        measure(cluster, airflow, count)


if __name__ == "__main__":
    main()
