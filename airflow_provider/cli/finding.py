"""From what a user types to a run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from airflow_provider.backends.base import Backend, StoredRun
from airflow_provider.job.errors import InvalidJob

_MOST_SHOWN = 5


def all_runs(backend: Backend) -> list[StoredRun]:
    """The newest comes first. Each has `info`, and its `job` has the id if that is known."""
    # An upload's entry has no time.
    runs = [_with_id(run) for run in backend.inventory().runs if run.info and run.info.created_at]
    return sorted(runs, key=lambda run: run.info.created_at if run.info else 0, reverse=True)


def find_run(backend: Backend, typed: str, runs: Sequence[StoredRun] | None = None) -> StoredRun:
    """`typed` is a job id, a run's name, its unique start, or its directory. The run has `info`."""
    word = PurePosixPath(typed.strip().partition(";")[0]).name
    if not word:
        raise InvalidJob(f"{typed!r} names no job. Give its id, or its name as `gpujobs list` shows it.")
    runs = all_runs(backend) if runs is None else runs
    # Ids come round again, and only the newest job with one can be live.
    if exact := next((run for run in runs if word in (run.job.job_id, run.job.name)), None):
        return exact
    if ended := backend.find_ended(word):
        return ended
    if unnoted := _by_polling(backend, word, runs):
        return unnoted
    # A mistyped id must not hit a run whose name happens to start with digits.
    started = [run for run in runs if run.job.name.startswith(word) and not word.isdigit()]
    if len(started) == 1:
        return started[0]
    raise InvalidJob(_why_not(word, started, runs))


def _with_id(run: StoredRun) -> StoredRun:
    return replace(run, job=replace(run.job, job_id=run.job.job_id or run.submitted_id))


def _by_polling(backend: Backend, job_id: str, runs: Sequence[StoredRun]) -> StoredRun | None:
    """A submit that was cut short has not noted its job's id."""
    unnoted = {run.job: run for run in runs if not run.job.job_id}
    for job, status in (backend.poll(unnoted) if unnoted else {}).items():
        if status and status.job_id == job_id:
            return replace(unnoted[job], job=replace(job, job_id=job_id))
    return None


def _why_not(word: str, started: Sequence[StoredRun], runs: Sequence[StoredRun]) -> str:
    if started:
        names = ", ".join(run.job.name for run in started[:_MOST_SHOWN])
        return f"{len(started)} runs start with {word!r}, such as {names}. Give more of the name, or the id."
    part = re.fullmatch(r"([0-9]+)[_+][0-9]+", word)
    if part and any(run.job.job_id == part[1] for run in runs):
        return f"{word} is a part of job {part[1]}. Name the whole job."
    return (
        f"There is no job {word!r} under this connection's root_dir. `gpujobs list` shows what is there. "
        "Check --profile and --conn-id."
    )
