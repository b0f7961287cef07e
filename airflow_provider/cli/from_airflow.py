"""What the command line takes from Airflow. Importing that takes seconds, so only these functions do."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from airflow_provider.backends.cloud.mover.routes import Bucket
from airflow_provider.backends.connection import ConnectionFields


def connection(conn_id: str) -> ConnectionFields:
    with _outside_a_task():
        from airflow_provider.hooks.connections import fields_of, find_connection

        return fields_of(find_connection(conn_id))


def variable(key: str) -> str | None:
    with _outside_a_task():
        from airflow.sdk import Variable

        value = Variable.get(key, default=None)
        return None if value is None else str(value)


def bucket(url: str) -> Bucket:
    with _outside_a_task():
        from airflow_provider.hooks.staging import StagingBucket

        return StagingBucket(url)


@contextmanager
def _outside_a_task() -> Iterator[None]:
    # Without this, Airflow looks only at the environment and at secrets backends, and not in its database.
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
    # Airflow logs to standard output, which is for our answers.
    with redirect_stdout(sys.stderr):
        yield
    _keep_logging_to_stderr()


def _keep_logging_to_stderr() -> None:
    """Each of Airflow's loggers takes the standard output of the moment when it first logs."""
    import structlog

    make_logger = structlog.get_config()["logger_factory"]

    def make_quiet_logger(*names: object) -> object:
        with redirect_stdout(sys.stderr):
            return make_logger(*names)

    structlog.configure(logger_factory=make_quiet_logger)
