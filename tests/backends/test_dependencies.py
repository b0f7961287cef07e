"""`depends_on_jobs`: in Slurm's queue where there is one, and before the submit elsewhere."""

import pytest

from airflow_provider.job.errors import InvalidJob, Refused
from airflow_provider.lifecycle.steps import Pause
from harness.endings import failure, let_go, wait_for_output
from harness.host import Task
from harness.jobs import GATED
from harness.waiting import wait_until


def detached(backend, command=GATED):
    task = Task(backend)
    result = task.run(command, detached=True)
    if command == GATED:
        wait_for_output(task, "is up")
    return task, result


def test_a_chain_waits_in_slurms_queue_with_any_type(slurm, cluster):
    first, output = detached(slurm)
    on_success, on_any, on_failure = Task(slurm), Task(slurm), Task(slurm)
    cases = {
        "success": (on_success, {"depends_on_jobs": output}),
        "any": (on_any, {"depends_on_jobs": [f"afterany:{output['job_id']}"]}),
        "failure": (on_failure, {"depends_on_jobs": [output], "dependency_type": "afternotok"}),
    }
    for task, arguments in cases.values():
        task.start("true", **arguments)
        wait_until(lambda task=task: [job.reason for job in cluster.queue(task.task_id)] == ["Dependency"])

    let_go(first, exit_code=3)

    for name in ("any", "failure"):
        assert cases[name][0].run("true", **cases[name][1])["state"] == "succeeded"
    failed = failure(on_success, "true", depends_on_jobs=output)
    assert failed.permanent
    assert "DependencyNeverSatisfied" in str(failed)
    assert cluster.queue(on_success.task_id) == []


def test_a_job_that_has_ended_is_judged_before_the_submit(shell_backend):
    (good, done), (bad, broken) = detached(shell_backend, "true"), detached(shell_backend, "exit 3")
    wait_until(lambda: not (good.status.state.is_live or bad.status.state.is_live))
    task = Task(shell_backend)

    with pytest.raises(Refused, match=r"can never start: .* \(afterok\), which ended as failed"):
        task.run("true", depends_on_jobs=[done, broken])

    assert task.status is None
    assert Task(shell_backend).run("true", depends_on_jobs=done)["state"] == "succeeded"


def test_an_id_that_slurm_never_knew_is_refused(slurm):
    with pytest.raises(Refused, match="nothing tells how that ended"):
        Task(slurm).run("true", depends_on_jobs="afterany:9999999")
    with pytest.raises(InvalidJob, match="Slurm job id"):
        Task(slurm).run("true", depends_on_jobs="train")


def test_without_a_queue_the_submit_waits(local):
    first, output = detached(local)
    task = Task(local)

    assert isinstance(task.first_step("true", depends_on_jobs=output), Pause)
    assert task.status is None
    let_go(first)
    assert task.run("true", depends_on_jobs=output)["state"] == "succeeded"
