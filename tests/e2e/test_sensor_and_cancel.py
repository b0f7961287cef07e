"""JobSensor and CancelJobOperator, on detached jobs and on jobs that Airflow never submitted."""

import secrets
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.jobs import GATED, JobTask
from harness.waiting import wait_until

pytestmark = pytest.mark.xdist_group("sensor_and_cancel")

DAG = """
from airflow.sdk import DAG
from airflow_provider import CancelJobOperator, JobSensor, SlurmJobOperator

ids = {ids!r}
with DAG(DAG_ID, default_args={{"conn_id": {name!r}, "poll_interval": 1}}, max_active_tasks=4):
    detached = {{"command": {command!r}, "wait_for_completion": False}}
    awaited = SlurmJobOperator(task_id="awaited{name}", **detached)
    JobSensor(task_id="detached", job=awaited.output)
    JobSensor(task_id="by_hand", job=ids["gated"])
    JobSensor(task_id="failed", job=ids["failing"], retries=3)
    JobSensor(task_id="soft_failed", job=ids["failing"], soft_fail=True)
    JobSensor(task_id="late", job=ids["endless"], timeout=15, retries=3)
    JobSensor(task_id="soft_late", job=ids["endless"], timeout=15, soft_fail=True)
    JobSensor(task_id="late_on_worker", job=ids["endless"], timeout=1, deferrable=False, retries=3)
    JobSensor(task_id="killed", job=ids["endless"])

    doomed = SlurmJobOperator(task_id="doomed{name}", **detached)
    cancel = CancelJobOperator(task_id="cancel", job=doomed.output)
    cancel >> JobSensor(task_id="cancelled", job=doomed.output)
    CancelJobOperator(task_id="cancel_by_id", job=ids["doomed"])
    CancelJobOperator(task_id="cancel_ended", job=ids["failing"])
"""


@pytest.fixture(scope="module")
def scene(airflow, cluster):
    name, connection = secrets.token_hex(4), cluster.connection()
    root_dir = Path(connection["extra"]["root_dir"])
    scripts = {
        "gated": f"until [ -e {root_dir}/go ]; do sleep 0.2; done",
        "failing": "exit 3",
        "endless": "sleep infinity",
        "doomed": "sleep infinity",
    }
    sbatch = ["sbatch", "--parsable", "--output=/dev/null"]
    ids = {
        kind: cluster.run_as_user(*sbatch, f"--job-name=hand_{kind}{name}", f"--wrap={script}").strip()
        for kind, script in scripts.items()
    }
    wait_until(lambda: not cluster.queue(f"hand_failing{name}"))
    airflow.add_connection(name, connection)
    run = airflow.trigger(airflow.add_dag(DAG.format(name=name, ids=ids, command=GATED)))
    yield SimpleNamespace(
        run=run, ids=ids, root_dir=root_dir, job=lambda kind: JobTask(run, kind + name, root_dir)
    )
    cluster.run("scancel", "--quiet", *ids.values())


def test_a_sensor_relays_the_log_of_a_detached_job_and_returns_its_result(scene):
    job = scene.job("awaited")
    scene.run.wait_for_log("detached", "attempt 1 is up")
    assert scene.run.state("detached") == "deferred"

    job.let_go()

    scene.run.wait_for("detached", "success")
    result, lines = scene.run.xcom("detached"), scene.run.log("detached").splitlines()
    assert (result["job_id"], result["result"]) == (job.result["job_id"], {"attempt": 1})
    assert result["checkpoint_dir"] == str(job.checkpoint_dir)
    assert (lines.count("attempt 1 is up"), lines.count("attempt 1 is through")) == (1, 1)


def test_a_sensor_waits_for_a_job_that_was_submitted_by_hand(scene):
    scene.run.wait_for_log("by_hand", "is running")

    (scene.root_dir / "go").touch()

    scene.run.wait_for("by_hand", "success")
    result = scene.run.xcom("by_hand")
    assert (result["job_id"], result["state"], result["exit_code"]) == (scene.ids["gated"], "succeeded", 0)


def test_a_sensor_fails_as_its_job_did_without_deferring_or_retrying(scene):
    scene.run.wait_for("failed", "failed", try_number=1)
    scene.run.wait_for("soft_failed", "skipped")

    assert "exit code 3" in scene.run.log("failed")
    assert "DEFERRED" not in scene.run.log("failed")


def test_a_sensor_that_times_out_or_is_killed_leaves_the_job(scene, cluster):
    scene.run.wait_for_log("killed", "is running")

    scene.run.mark("killed", "failed")

    wait_until(lambda: "trigger completed" in scene.run.log("killed"), 240, explain=scene.run.report)
    assert "cancelled" not in scene.run.log("killed").replace("Trigger cancelled", "")
    scene.run.wait_for("soft_late", "skipped")
    for task in ("late", "late_on_worker"):
        scene.run.wait_for(task, "failed", try_number=1)
        assert "AirflowSensorTimeout" in scene.run.log(task)
    assert [each.state for each in cluster.queue(scene.job("hand_endless").name)] == ["RUNNING"]


def test_the_cancel_task_cancels_a_live_job_and_leaves_one_that_ended(scene, cluster):
    for task in ("cancel", "cancel_by_id", "cancel_ended"):
        scene.run.wait_for(task, "success")

    scene.job("hand_doomed").slurm_states(cluster, ["CANCELLED"])
    scene.job("hand_failing").slurm_states(cluster, ["FAILED"])
    assert "Its state is failed" in scene.run.log("cancel_ended")
    scene.run.wait_for("cancelled", "failed")
    assert "the task cancel cancelled it" in scene.run.log("cancelled")
    assert not cluster.queue(scene.job("doomed").name)
