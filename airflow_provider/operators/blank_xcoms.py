"""Airflow logs an error for each look at an XCom that is not there, so a try begins by making ours."""

from contextlib import suppress
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.xcom import XCom

from airflow_provider.hooks.task_identity import ids_of
from airflow_provider.lifecycle.history import LIVE_KEY
from airflow_provider.triggers import bookmark


def blank_xcoms(task_instance: Any) -> None:
    """Only for `execute`, before which Airflow has deleted the task's XComs."""
    with suppress(AirflowRuntimeError, OSError):
        for key in (LIVE_KEY, bookmark.XCOM_KEY):
            XCom.set(key, None, **ids_of(task_instance))
