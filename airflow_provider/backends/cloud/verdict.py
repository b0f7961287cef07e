"""One status from a workload's phase and the job's own story. Neither API gives an exit code."""

from collections.abc import Callable
from dataclasses import replace

from airflow_provider.backends.cloud.platform import Cause, Phase, Workload
from airflow_provider.backends.cloud.story import Story
from airflow_provider.job.record import Record
from airflow_provider.job.status import Cancellation, JobStatus, State

_KILLED = 137


def live_status(workload: Workload, story: Story) -> JobStatus:
    if workload.phase is Phase.WAITING:
        status = story.record.status(State.PENDING, workload.message)
    else:
        status = story.record.status(State.RUNNING)
    return replace(status, job_id=workload.id, has_log=status.has_log or workload.phase is not Phase.WAITING)


def final_status(
    workload: Workload, story: Story, cancellation: Cancellation | None, explain: Callable[[], Cause]
) -> JobStatus:
    record = story.record
    status = _outcome(workload, story, cancellation, explain)
    began = record.attempts[-1].began if record.attempts else None
    return replace(
        status,
        job_id=workload.id,
        has_log=True,
        gpu_hours=record.gpu_hours(max(0, story.last_seen_at - began) if began else 0),
        code_gone="code_gone" in record.events,
    )


def _outcome(
    workload: Workload, story: Story, cancellation: Cancellation | None, explain: Callable[[], Cause]
) -> JobStatus:
    record, own = story.record, story.record.outcome()
    if own.state is State.SUCCEEDED:
        return own
    if workload.phase is Phase.SUCCEEDED and (not record.has_ended or "interrupted" in record.events):
        # Pod 0 exits 0 only for a true success. Its log is missing, or ends at an earlier start.
        return replace(record.status(State.SUCCEEDED), exit_code=0)
    if story.is_duplicate:
        return record.status(State.LOST, "only a duplicate of it can be found")
    if workload.phase is Phase.STOPPED or cancellation:
        reason = cancellation.reason if cancellation else "it was stopped or deleted outside this task"
        return record.status(State.CANCELLED, reason)
    if workload.phase is Phase.OVER:
        return own
    return _failure(record, own, explain())


def _failure(record: Record, own: JobStatus, cause: Cause) -> JobStatus:
    """The job knows best why it failed, unless something from outside cut it short."""
    was_cut_short = own.state in (State.LOST, State.CANCELLED, State.NODE_FAILED) or own.exit_code == _KILLED
    if not was_cut_short or (not cause.state and own.state is State.NODE_FAILED):
        return own
    if cause.state:
        return record.status(cause.state, cause.reason)
    said = {State.LOST: "it left no record of how it ended", State.CANCELLED: "one of its pods was stopped"}
    reason = said.get(own.state, own.reason)
    return record.status(State.FAILED, f"{reason} ({cause.reason})" if cause.reason else reason)
