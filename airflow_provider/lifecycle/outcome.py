"""From a job that is gone to the task's result, or its failure."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from airflow_provider.backends.base import Backend, Outputs
from airflow_provider.job.gpu_usage import gpu_usage
from airflow_provider.job.group_record import culprit_of, member_status
from airflow_provider.job.identity import JobRef
from airflow_provider.job.layout import RunInfo
from airflow_provider.job.result import JobFailed, JobResult, failure_message, parse_result
from airflow_provider.job.status import JobStatus, State
from airflow_provider.lifecycle.log_relay import LogPosition, last_lines, log_of, relay_to_end

log = logging.getLogger(__name__)

QUOTED_LINES = 20

ReadSecret = Callable[[str], str | None]


def job_result(job: JobRef, status: JobStatus, info: RunInfo | None, result: object = None) -> JobResult:
    return JobResult(
        job_id=status.job_id or job.job_id,
        state=status.state.value,
        exit_code=status.exit_code,
        reason=status.reason,
        run_dir=job.run_dir,
        checkpoint_dir=info.checkpoint_dir if info else None,
        attempt=status.attempt,
        result=result,
        gpu_hours=round(status.gpu_hours, 6),
        commit=info.commit if info else None,
        code_digest=info.code_digest if info else None,
    )


def collect(
    backend: Backend,
    job: JobRef,
    status: JobStatus,
    relayed_to: LogPosition,
    read_secret: ReadSecret,
) -> JobResult:
    """For a job that was only watched."""
    outputs = backend.close_run(job)
    show_rest_of_log(backend, job, relayed_to)
    return report(job, status, outputs, read_secret)


def show_rest_of_log(backend: Backend, job: JobRef, position: LogPosition, member: str | None = None) -> None:
    for line in relay_to_end(backend, job, position, member):
        log.info("%s", line)


def report(job: JobRef, status: JobStatus, outputs: Outputs, read_secret: ReadSecret) -> JobResult:
    """Return the result of a success. Raise JobFailed for anything else."""
    result = _result(job, status, outputs, read_secret)
    if outputs.info and outputs.info.members:
        _add_members(result, job, status, outputs, read_secret)
    if status.state is not State.SUCCEEDED:
        message = failure_message(result, status.nodes, last_lines(outputs.log_tail, QUOTED_LINES))
        raise JobFailed(message, result, permanent=_is_permanent(status))
    log.info("Job %s succeeded, and used %g GPU-hours.", result["job_id"], result["gpu_hours"])
    return result


def _add_members(
    result: JobResult, job: JobRef, status: JobStatus, outputs: Outputs, read_secret: ReadSecret
) -> None:
    """Raises JobFailed in the name of the member that ended the group, if one did."""
    members, record = outputs.info.members if outputs.info else (), outputs.record
    culprit, message = culprit_of(status, record, members), ""
    result["members"] = {}
    for member in members:
        name, info = member.name, outputs.info and outputs.info.of_member(member)
        own_status = member_status(name, status, record, culprit)
        own_outputs = replace(
            outputs.members.get(name, Outputs()),
            info=info,
            trouble=outputs.trouble,
            record=record.of_member(name),
        )
        result["members"][name] = own = _result(log_of(job, name), own_status, own_outputs, read_secret)
        if name == culprit:
            message = failure_message(
                own, own_status.nodes, last_lines(own_outputs.log_tail, QUOTED_LINES), name
            )
            result["reason"] = f"member {name} failed: {own['reason']}"
    if culprit:
        raise JobFailed(message, result, permanent=_is_permanent(status), member=culprit)


def _result(job: JobRef, status: JobStatus, outputs: Outputs, read_secret: ReadSecret) -> JobResult:
    keys = outputs.info.secret_keys if outputs.info and outputs.result else ()
    own_result, complaint = _own_result(outputs.result, (read_secret(key) or "" for key in keys))
    if outputs.trouble and status.state is State.SUCCEEDED:
        complaint = f"JOB_RESULT_FILE was left out: {outputs.trouble}"
        log.warning("%s", complaint)
    result = job_result(job, replace(status, reason=status.reason or complaint), outputs.info, own_result)
    if usage := gpu_usage(outputs.record):
        result["gpu_usage"] = usage
    return result


def _is_permanent(status: JobStatus) -> bool:
    return bool(status.cancellation and status.cancellation.permanent)


def _own_result(data: bytes, secrets: Iterable[str]) -> tuple[object, str]:
    # Failing the task here would have a retry repeat a training that went well.
    try:
        return parse_result(data, secrets), ""
    except ValueError as error:
        complaint = f"JOB_RESULT_FILE was left out: {error}"
        log.warning("%s", complaint)
        return None, complaint
