"""Decorated functions under a real scheduler and triggerer."""

import secrets

DAG = """\
from airflow.sdk import DAG, task

with DAG(DAG_ID, default_args={"conn_id": CONN_ID, "poll_interval": 1, "deferrable": False}):
    @task.slurm(deferrable=True)
    def plan(run_id) -> dict:
        return {"run": run_id, "rates": [0]}

    @task.slurm(retries=1)
    def unsendable(rates):
        return set(rates)

    @task.slurm
    def rates(given):
        return given

    @task.slurm
    def train(rate):
        return 1 / rate

    @task.slurm(wait_for_completion=False)
    def detached():
        pass

    planned = plan()["rates"]
    unsendable(planned)
    train.expand(rate=rates(planned))
    detached()
"""


def test_values_and_failures_reach_airflow(airflow, cluster):
    conn_id = airflow.add_connection(f"function{secrets.token_hex(4)}", cluster.connection())
    dag_id = airflow.add_dag(DAG.replace("CONN_ID", repr(conn_id)))
    run = airflow.trigger(dag_id)

    run.wait("failed")
    assert run.xcom("plan") == run.xcom("plan", "job_result")["result"] == {"run": run.run_id, "rates": [0]}
    assert run.xcom("detached") == run.xcom("detached", "job_result")
    assert run.xcom("detached")["job_id"].isdigit()

    assert run.try_number("unsendable") == 1
    assert "unsendable() ran to its end, but its return value cannot travel" in run.log("unsendable")

    file = airflow.dags_folder / f"{dag_id}.py"
    line = file.read_text().splitlines().index("        return 1 / rate") + 1
    assert f'File "{file}", line {line}, in train' in run.log("train", map_index=0)
    assert "ZeroDivisionError" in run.log("train", map_index=0)
