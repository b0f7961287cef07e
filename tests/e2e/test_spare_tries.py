"""With default settings, an interrupted try is continued, a failure is final, and a clear is no retry."""

import secrets

import pytest

from airflow_provider.operators.spare_tries import SPARE_TRIES
from harness.jobs import GATED, JobTask, Source
from harness.waiting import wait_until

pytestmark = pytest.mark.xdist_group("spare_tries")

KINDS = """
import os, signal
from airflow.sdk import DAG, task
from airflow_provider import JobOperator

def die_in_first_try(context, result):
    if context["ti"].try_number == 1:
        os.kill(os.getpid(), signal.SIGKILL)

with DAG(DAG_ID, default_args={{"conn_id": {conn_id!r}, "poll_interval": 0.2, "deferrable": False}}):
    @task.gpu_job(post_execute=die_in_first_try)
    def function(number):
        import os

        return int(os.environ["JOB_ATTEMPT"])

    function.expand(number=[1])
    JobOperator.partial(task_id="failing").expand(command=["exit 3"])
    JobOperator(task_id="template", command="{{{{ 1 / 0 }}}}", retries=1)
"""


@pytest.fixture
def local(tmp_path):
    return {"conn_type": "gpujobs_local", "extra": {"root_dir": str(tmp_path / "root")}}


def test_a_killed_worker_is_continued_and_a_clear_after_it_runs_the_new_code(airflow, local, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "version").write_text("old code\n")
    case = {
        "command": f"cat version{GATED}",
        "code": Source(f"LocalCode({str(code)!r})"),
        "deferrable": False,
    }
    killed, cleared = JobTask.trigger_many(airflow, local, {"killed": case, "cleared": case}).values()
    run = killed.run
    for job in (killed, cleared):
        job.wait_until_up()
    (code / "version").write_text("newer code\n")

    run.kill_worker(cleared.name)
    run.clear(cleared.name)
    wait_until(lambda: run.task_state(killed.name)["gpujobs_tries"]["clear_number"] == 1, explain=run.report)
    run.kill_task(killed.name)

    run.wait_for_log(killed.name, "Adopting job")
    cleared.wait_until_up(attempt=2)
    for job in (killed, cleared):
        job.let_go()
    run.wait("success")
    # Airflow 3.3 hides this clear from the task, which is the hard case. Later releases add a try for it.
    assert run.task_instance(cleared.name)["max_tries"] == SPARE_TRIES + (0 if airflow.is_3_3 else 1)
    assert (killed.starts, "old code" in killed.log()) == ([1], True)
    assert (cleared.starts, "newer code" in cleared.log()) == ([1, 2], True)


def test_mapped_tasks_have_spare_tries_and_no_error_gets_one(airflow, local):
    conn_id = airflow.add_connection(secrets.token_hex(4), local)
    run = airflow.trigger(airflow.add_dag(KINDS.format(conn_id=conn_id)))

    run.wait("failed")

    run.wait_for("function", "success", map_index=0, try_number=2, timeout=0)
    assert run.xcom("function", map_index=0) == 1
    run.wait_for("failing", "failed", map_index=0, try_number=1, timeout=0)
    run.wait_for("template", "failed", try_number=2, timeout=0)


@pytest.mark.full
def test_many_short_jobs_all_succeed_once(airflow, local):
    cases = {f"short{number}_": {"command": 'echo 1 >>"$JOB_CHECKPOINT_DIR/starts"'} for number in range(17)}
    jobs = JobTask.trigger_many(airflow, local, cases)

    jobs["short0_"].run.wait("success", timeout=600)

    assert [job.starts for job in jobs.values()] == [[1]] * 17
