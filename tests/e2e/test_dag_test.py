"""`dag.test()` runs triggers in line, with no scheduler and no triggerer."""

import secrets

from harness.machine import run
from harness.waiting import wait_until

DAG = """
from airflow.sdk import DAG
from airflow_provider import JobSensor, SlurmJobOperator

defaults = {{"conn_id": {name!r}, "poll_interval": 1}}
with DAG(DAG_ID, default_args=defaults, is_paused_upon_creation=True) as dag:
    SlurmJobOperator(task_id="waited{name}", command="sleep 2; echo $((6 * 7)) is the answer")
    detached = SlurmJobOperator(task_id="detached{name}", command="sleep 2", wait_for_completion=False)
    JobSensor(task_id="sensor", job=detached.output)

if __name__ == "__main__":
    print("The run ended as", dag.test().state)
"""


def test_a_dag_runs_on_slurm_under_dag_test(airflow, cluster):
    name = airflow.add_connection(secrets.token_hex(4), cluster.connection())
    dag_id = airflow.add_dag(DAG.format(name=name))

    output = run(airflow.python, airflow.dags_folder / f"{dag_id}.py", env=airflow.env, timeout=300).stdout

    assert "The run ended as success" in output
    assert output.count("42 is the answer") == 1
    wait_until(lambda: [job.state for job in cluster.jobs(name)] == ["COMPLETED"] * 2)
