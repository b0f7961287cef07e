"""The test deployment of Airflow behaves as the other tests assume."""

import os
import signal
import uuid

import pytest

from harness.airflow import AirflowDeployment
from harness.sandbox import is_alive
from harness.waiting import wait_until

WAITS_FOR_A_FILE = """
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG

with DAG(DAG_ID):
    FileSensor(task_id="wait", filepath="{path}", fs_conn_id="{name}", pool="{name}",
               deferrable=True, poke_interval=0.5)
"""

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


def defer_until_file(airflow, path):
    name = airflow.add_pool(uuid.uuid4().hex)
    airflow.add_connection(name, {"conn_type": "fs"})
    run = airflow.trigger(airflow.add_dag(WAITS_FOR_A_FILE.format(path=path, name=name)))
    run.wait_for("wait", "deferred")
    return run, name


def test_a_deferred_task_holds_no_slot_and_resumes(airflow, tmp_path):
    run, pool = defer_until_file(airflow, tmp_path / "go")
    assert (airflow.pool(pool)["occupied_slots"], airflow.pool(pool)["deferred_slots"]) == (0, 1)
    (tmp_path / "go").touch()
    run.wait("success")
    assert "Found File" in run.log("wait")


def test_a_deferred_task_shows_its_trigger_log_and_obeys_the_ui(airflow):
    run = airflow.trigger(airflow.add_dag(WAITS_FOR_A_DAY))
    run.wait_for_log("wait", "seconds remaining")
    assert run.state("wait") == "deferred"
    run.clear("wait")
    run.wait_for("wait", "deferred", try_number=2)
    run.mark("wait", "success")
    run.wait("success")
    run.clear("wait")
    run.wait_for("wait", "deferred", try_number=3)
    run.mark_run("failed")
    run.wait_for("wait", "failed")
    run.clear("wait")
    run.wait_for("wait", "deferred", try_number=4)
    run.delete()
    assert (run.state(), run.state("wait")) == (None, None)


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


def test_a_killed_worker_is_retried(airflow):
    run = airflow.trigger(airflow.add_dag(HANGS_TWICE))
    os.kill(run.worker_pid("work"), signal.SIGKILL)
    run.wait_for("work", "running", try_number=2)
    run.kill_worker("work")
    run.wait("success")
    assert run.try_number("work") == 3


def test_a_private_deployment_survives_restarts_and_leaves_nothing(tmp_path):
    with AirflowDeployment() as airflow:
        run, _ = defer_until_file(airflow, tmp_path / "go")
        wait_until(lambda: run.task_instance("wait")["triggerer_job"], interval=1)
        airflow.kill_component("triggerer")
        airflow.kill_component("scheduler")
        airflow.start_component("triggerer_2")
        airflow.start_component("scheduler")
        (tmp_path / "go").touch()
        run.wait("success")
        airflow.stop_component("triggerer_2")
        processes = airflow.sandbox.descendants("*")
    assert not any(map(is_alive, processes))
