"""Cancel what a task leaves behind."""

import logging
from dataclasses import replace

from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.identity import JobRef
from airflow_provider.job.status import Cancellation
from airflow_provider.lifecycle.order import Host

log = logging.getLogger(__name__)


def abandon(host: Host, reason: str) -> None:
    """Cancel the task's job and its data movers, because nobody will watch them any more."""
    if staging := host.load_staging():
        cancel_or_warn(host, staging.conn_id, staging.upload.job, reason)
    state = host.load_state()
    if state is None or state.ended or (state.info.detached and state.job.job_id):
        return
    host.save_state(replace(state, abandoned=True))
    cancel_or_warn(host, state.conn_id, state.job, reason)


def cancel_or_warn(host: Host, conn_id: str | None, job: JobRef, reason: str) -> None:
    name = job.job_id or job.name
    try:
        host.connect(conn_id).cancel(job, Cancellation(reason))
    except GpuJobsError as error:
        log.error("Could not cancel job %s. The next try or the reaper will. %s", name, error)
    else:
        log.info("Cancelled job %s: %s.", name, reason)
