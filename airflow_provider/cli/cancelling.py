"""Cancel the jobs that a user names, and say what became of each."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider.backends.base import Backend, StoredRun
from airflow_provider.cli.describing import info_of, poll, show_task, summary
from airflow_provider.cli.finding import all_runs, find_run
from airflow_provider.cli.host import DEPLOYMENT
from airflow_provider.cli.output import answer, answer_json
from airflow_provider.job.status import Cancellation, JobStatus, State


def cancel(backend: Backend, jobs: Sequence[str], *, as_json: bool) -> None:
    known = all_runs(backend)
    runs = [find_run(backend, job, known) for job in jobs]
    rows = []
    for run, status in zip(runs, poll(backend, runs), strict=True):
        cancelled, told = _cancel(backend, run, status), summary(run, status)
        rows.append(
            {"job_id": told["job_id"], "name": told["name"], "was": told["state"], "cancelled": cancelled}
        )
        if not as_json:
            answer(_news(told, cancelled))
    if as_json:
        answer_json(rows)


def _cancel(backend: Backend, run: StoredRun, status: JobStatus) -> bool:
    # A job without a trace may yet turn up, as its submit may still be under way.
    if not (status.state.is_live or (status.state is State.LOST and not run.is_closed)):
        return False
    backend.cancel(run.job, Cancellation("it was cancelled with gpujobs"))
    info = info_of(run)
    if status.state is State.PENDING and info.owner.deployment == DEPLOYMENT and info.secret_keys:
        # A job removes its own secrets, and this one will never start.
        backend.close_run(run.job)
    return True


def _news(told: Mapping[str, Any], cancelled: bool) -> str:
    name, task = told["job_id"] or told["name"], told["task"]
    of_task = f" of the task {show_task(task)}" if task else ""
    return f"Cancelled job {name}{of_task}." if cancelled else f"Job {name} has ended as {told['state']}."
