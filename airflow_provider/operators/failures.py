"""Tell Airflow which errors deserve no retry."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow.sdk.exceptions import AirflowFailException

from airflow_provider.job.errors import GpuJobsError


@contextmanager
def as_airflow_failures() -> Iterator[None]:
    try:
        yield
    except GpuJobsError as error:
        if error.permanent:
            raise AirflowFailException(str(error)) from error
        raise
