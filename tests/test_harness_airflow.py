"""The test deployment of Airflow behaves as the other tests assume."""

import pytest

WAITS_FOR_A_DAY = """
from datetime import timedelta
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG

with DAG(DAG_ID):
    WaitSensor(task_id="wait", time_to_wait=timedelta(days=1), deferrable=True)
"""

HANGS_TWICE = """
import time
from airflow.sdk import DAG, task

with DAG(DAG_ID):
    @task(retries=2)
    def work(ti):
        time.sleep(600 if ti.try_number < 3 else 0)
    work()
"""


def test_values_and_failures_come_back(airflow):
    airflow.set_variable("harness_greeting", "hello")
    dag_id = airflow.add_dag("""
        from airflow.sdk import DAG, Variable, task

        with DAG(DAG_ID):
            @task
            def greet(index, dag_run=None, task_state_store=None):
                task_state_store.set("seen", {"index": index})
                if index:
                    raise ValueError("only one")
                return {Variable.get("harness_greeting"): dag_run.conf["who"]}
            greet.expand(index=[0, 1])
    """)
    run = airflow.trigger(dag_id, conf={"who": "world"})
    assert run.wait() == "failed"
    assert run.xcom("greet", map_index=0) == {"hello": "world"}
    assert run.task_state("greet", map_index=1) == {"seen": {"index": 1}}
    assert "ValueError: only one" in run.log("greet", map_index=1)
    with pytest.raises(AssertionError, match="only one"):
        run.wait_for("greet", "success", map_index=1)


def test_a_dag_file_can_be_replaced_and_its_import_error_is_raised(airflow):
    dag_id = airflow.add_dag(WAITS_FOR_A_DAY)
    airflow.add_dag(HANGS_TWICE, dag_id)
    assert [task["task_id"] for task in airflow.api("GET", f"/dags/{dag_id}/tasks")["tasks"]] == ["work"]
    with pytest.raises(ImportError, match="ZeroDivisionError"):
        airflow.add_dag("1 / 0")
