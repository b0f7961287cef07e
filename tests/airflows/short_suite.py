"""The main promises on a real Airflow, with local jobs. All cases run side by side, in one DAG run.

`make test-airflows` runs this file on the oldest and the newest Airflow. Its name keeps it out of
`make test`, whose longer tests cover the same ground.
"""

import pytest

from harness.local_jobs import GATED, LocalJobTask
from harness.waiting import wait_until

DAG = """
from airflow.sdk import DAG, task
from airflow_provider import JobGroup, JobOperator

@task.gpu_job
def double(number):
    return 2 * number

with DAG(DAG_ID, default_args={"conn_id": "here", "poll_interval": 1, "retry_delay": 1}):
    JobOperator(task_id="plain", command=GATED)
    fails_once = 'echo "$JOB_ATTEMPT" > "$JOB_RESULT_FILE"; ((JOB_ATTEMPT > 1))'
    JobOperator(task_id="retried", command=fails_once, retries=1)
    JobOperator(task_id="cleared", command=GATED, pool="held")
    JobOperator(task_id="cleared_on_worker", command=GATED, deferrable=False)
    JobOperator(task_id="marked", command=GATED)
    with JobGroup("group") as group:
        group.member("server", command="sleep 600", service=True)
        group.member("trainer", command='echo trained; echo 7 > "$JOB_RESULT_FILE"')
    double.expand(number=[1, 21])
"""
NIGHTLY = """
from airflow.sdk import DAG, task
from airflow_provider import previous_result

@task
def train(part, before, ds=None):
    return {"model": f"{ds}/{part}", "before": before}

with DAG(DAG_ID):
    train(0, previous_result("train")["model"])
    train.override(task_id="shard").partial(before=previous_result("shard")["model"]).expand(part=[1])
"""


@pytest.fixture(scope="module")
def root_dir(airflow):
    return airflow.sandbox.directory("jobs")


@pytest.fixture(scope="module")
def run(airflow, root_dir):
    airflow.add_connection("here", {"conn_type": "gpujobs_local", "extra": {"root_dir": str(root_dir)}})
    airflow.add_pool("held")
    return airflow.trigger(airflow.add_dag(f"GATED = {GATED!r}\n{DAG}"))


@pytest.fixture
def job_of(run, root_dir):
    return lambda task: LocalJobTask(run, task, root_dir)


def job_page(airflow, run, task, **params):
    return airflow.api.page(f"/gpujobs/dags/{run.dag_id}/job", run_id=run.run_id, task_id=task, **params)


def test_a_job_is_submitted_once_and_watched_by_a_trigger(airflow, run, job_of):
    job = job_of("plain")
    job.wait_for("deferred")
    job.wait_until_up()
    wait_until(lambda: ">Running<" in job_page(airflow, run, "plain"), 120, explain=run.report)

    job.let_go()

    job.wait_for("success")
    assert (job.starts, job.result["state"], run.try_number("plain")) == ([1], "succeeded", 1)
    assert "attempt 1 is through" in job.log()


def test_marking_a_task_failed_cancels_its_job(airflow, run, job_of):
    job = job_of("marked")
    job.wait_for("deferred")
    job.wait_until_up()

    run.mark("marked", "failed")

    job.wait_until_gone()
    assert (job.cancel_reason, run.state("marked")) == ("its task was marked failed", "failed")
    # Airflow 3.4 lets a trigger write XComs only while its task is deferred.
    shown = ">Cancelled<" if airflow.is_3_3 else ">Last seen running<"
    wait_until(lambda: shown in job_page(airflow, run, "marked"), 120, explain=run.report)


def test_a_clear_cancels_the_job_even_if_the_next_try_cannot_start(airflow, run, job_of):
    job = job_of("cleared")
    job.wait_for("deferred")
    job.wait_until_up()
    airflow.resize_pool("held", 0)

    # The triggerer learns of the clear only once the next try waits for its slot.
    with airflow.frozen_component("triggerer"):
        run.clear("cleared")
        job.wait_for("scheduled")

    job.wait_until_gone()
    airflow.resize_pool("held", 1)
    finish_second_job(job)


def test_a_clear_cancels_the_job_of_a_task_that_waits_on_its_worker(run, job_of):
    job = job_of("cleared_on_worker")
    job.wait_until_up()

    run.clear(job.name)

    job.wait_until_gone()
    finish_second_job(job)


def finish_second_job(job):
    wait_until(lambda: len(job.starts) == 2, 240, explain=job.run.report)
    job.let_go()
    job.wait_for("success")
    assert (len(job.starts), job.run.try_number(job.name)) == (2, 2)


def test_a_retry_runs_a_second_job(run):
    run.wait_for("retried", "success")

    assert (run.try_number("retried"), run.xcom("retried")["result"]) == (2, 2)


def test_a_group_gives_each_member_its_log_and_result(run):
    for task in ("job", "server", "trainer"):
        run.wait_for(f"group.{task}", "success")

    assert run.xcom("group.trainer")["result"] == 7
    assert "trained" in run.log("group.trainer")


def test_a_mapped_decorator_returns_the_functions_values(run):
    for index in (0, 1):
        run.wait_for("double", "success", map_index=index)

    assert [run.xcom("double", map_index=index) for index in (0, 1)] == [2, 42]


def test_both_pages_show_each_job_once(airflow, run):
    run.wait_for("retried", "success")
    for index in (0, 1):
        run.wait_for("double", "success", map_index=index)

    retried, listed = job_page(airflow, run, "retried"), airflow.api.page("/gpujobs/jobs")

    assert "Try 1" in retried and "Try 2" in retried
    assert ">Succeeded<" in job_page(airflow, run, "double", map_index=1)
    links = [f"/tasks/{task}/plugin/gpu-job" for task in ("retried", "double/mapped/0", "double/mapped/1")]
    assert [listed.count(link) for link in links] == [2, 1, 1]


def test_a_run_gets_the_results_of_the_run_before_it(airflow):
    dag_id = airflow.add_dag(NIGHTLY)
    launched = {"gpujobs_code": {"stage": "0" * 64}}
    first, skipped = (
        airflow.trigger(dag_id, conf, f"2026-01-0{day}T00:00:00Z") for day, conf in ((1, None), (2, launched))
    )
    first.wait("success"), skipped.wait("success")

    last = airflow.trigger(dag_id, None, "2026-01-03T00:00:00Z")
    last.wait("success")

    assert first.xcom("train")["before"] is None
    assert last.xcom("train")["before"] == "2026-01-01/0"
    assert last.xcom("shard", map_index=0)["before"] == ["2026-01-01/1"]
