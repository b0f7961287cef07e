import argparse
import os
import sys
import time
from pathlib import Path
from random import Random

from chaos import verdict, workload
from chaos.faults import Faults
from harness.airflow import AirflowDeployment
from harness.cluster import SlurmCluster
from harness.dag_run import FINISHED

LONGEST_RUN_SECONDS = 3600
SETTLING_SECONDS = 60
# A scheduler that is starved of CPU would take itself for dead, and reset its tasks over and over.
AIRFLOW_CONFIG = {"core.parallelism": 8, "scheduler.scheduler_health_check_threshold": 300}


def main():
    parser = argparse.ArgumentParser(description="Run many job tasks under random kills and outages.")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.umask(0o022)
    with SlurmCluster() as cluster, AirflowDeployment(config=AIRFLOW_CONFIG) as airflow:
        return int(any(run_chaos(Random(options.seed), options.tasks, airflow, cluster)))


def run_chaos(random, count, airflow, cluster):
    connection = cluster.connection()
    root_dir = Path(connection["extra"]["root_dir"])
    airflow.add_connection("cluster", connection)
    elements = workload.draw(random, count)
    reaper = airflow.add_dag(workload.REAPER)
    run = airflow.trigger(airflow.add_dag(workload.dag_source(elements)))
    faults, began = Faults(random, airflow, cluster, run), time.monotonic()
    while run.state() not in FINISHED and time.monotonic() - began < LONGEST_RUN_SECONDS:
        time.sleep(random.uniform(1, 6))
        faults.act_as_a_user(elements, root_dir)
        faults.strike()
        print(f"{time.monotonic() - began:5.0f} s: {task_states(airflow)}", flush=True)

    reaping = airflow.trigger(reaper)
    reaping.wait("success")
    settle(cluster)
    recorded = cluster.jobs()
    doubled = [element for element in elements if verdict.is_doubled(element, root_dir, run)]
    misreported = [element for element in elements if verdict.is_misreported(element, recorded, run)]
    leaked = cluster.queue()

    for element in (*doubled, *misreported):
        print(element, *last_words(run, element), sep="\n    ")
    print(f"Faults: {dict(faults.tally)}")
    print(f"{count} tasks made {len(recorded)} jobs. The reaper cancelled {len(reaping.xcom('reap') or [])}.")
    print(f"{len(doubled)} doubled, {len(leaked)} leaked, {len(misreported)} misreported")
    return doubled, leaked, misreported


def task_states(airflow):
    return dict(airflow.database.query("SELECT state, count(*) FROM task_instance GROUP BY 1 ORDER BY 1"))


def settle(cluster):
    """Give cancelled jobs time to go, and accounting time to catch up."""
    deadline = time.monotonic() + SETTLING_SECONDS
    while time.monotonic() < deadline and (cluster.queue() or not all(job.end for job in cluster.jobs())):
        time.sleep(1)


def last_words(run, element):
    for number in range(1, run.try_number(workload.TASK, element.index) + 1):
        for line in run.log(workload.TASK, number, element.index).splitlines()[-8:]:
            yield f"try {number}: {line}"


sys.exit(main())
