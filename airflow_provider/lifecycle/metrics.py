"""Read what a job that is gone has left in JOB_METRICS_FILE."""

import logging

from airflow_provider.backends.base import Backend, LogRange
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.identity import JobRef
from airflow_provider.job.values import MEGABYTE
from airflow_provider.lifecycle.history import Live

log = logging.getLogger(__name__)

_READ_BYTES = 4 * MEGABYTE
_MOST_READS = 16


def read_rest_of_metrics(backend: Backend, job: JobRef, live: Live) -> Live:
    for _ in range(_MOST_READS):
        offset = live.current_metrics.offset
        try:
            [chunk] = backend.read_logs([LogRange(job, offset, _READ_BYTES, is_metrics=True)])
        except GpuJobsError as error:
            log.warning("The job page lacks the end of the job's metrics. %s", error)
            break
        is_last = chunk is None or chunk.size <= offset + len(chunk.data)
        if chunk and chunk.data:
            live = live.having_read(chunk.data + b"\n" * (is_last and not chunk.data.endswith(b"\n")))
        if is_last:
            break
    return live
