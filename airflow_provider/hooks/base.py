"""What all hooks share."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider.backends.base import Backend
from airflow_provider.hooks.dashboard import FIELDS, dashboard_url
from airflow_provider.job.errors import GpuJobsError, InvalidJob
from airflow_provider.job.layout import DEFAULT_ROOT_DIR, Roots
from airflow_provider.job.values import is_blank, parse_line, parse_text


class JobHook(BaseHook):
    conn_name_attr = "conn_id"
    conn_type: ClassVar[str]
    accepted_conn_types: ClassVar[tuple[str, ...]]

    def __init__(self, conn_id: str | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id

    def get_conn(self) -> Backend:
        """The backend behind the connection. Its methods are not public API."""
        return self.backend(find_connection(self.conn_id) if self.conn_id else None)

    def test_connection(self) -> tuple[bool, str]:
        try:
            extras = self._extras(find_connection(self.conn_id)) if self.conn_id else {}
            if template := optional_line(extras, "dashboard_url"):
                dashboard_url(template, dict.fromkeys(FIELDS, ""))
            return True, self.get_conn().describe()
        except GpuJobsError as error:
            return False, str(error)

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        raise NotImplementedError

    @classmethod
    def _extras(cls, connection: Connection) -> Mapping[str, Any]:
        """Without the fields that the form saved empty."""
        if connection.conn_type not in cls.accepted_conn_types:
            raise InvalidJob(
                f"Connection {connection.conn_id!r} has the type {connection.conn_type!r}, "
                f"not {cls.conn_type!r}. Correct its type, or use JobOperator, which runs on the backend "
                "of its connection."
            )
        _check_extra(connection)
        return {name: value for name, value in connection.extra_dejson.items() if not is_blank(value)}


def _check_extra(connection: Connection) -> None:
    """Airflow reads a broken extra as an empty one, which would drop root_dir and host_key unseen."""
    try:
        is_object = isinstance(json.loads(connection.extra or "{}"), dict)
    except ValueError:
        is_object = False
    if not is_object:
        raise InvalidJob(
            f"The extra of connection {connection.conn_id!r} is not a JSON object. "
            'Write it as {"root_dir": "/scratch/jobs"}.'
        )


def find_connection(conn_id: str) -> Connection:
    if not conn_id:
        raise InvalidJob("conn_id is empty. Name a connection.")
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        # Airflow says the same when its secrets backend is down, so this deserves a retry.
        raise GpuJobsError(f"There is no connection {conn_id!r}. Add it, or correct conn_id.") from None


def optional_line(extras: Mapping[str, Any], name: str) -> str | None:
    if name not in extras:
        return None
    field = f"The connection's {name}"
    return parse_line(field, parse_text(field, extras[name]).strip())


def roots(extras: Mapping[str, Any]) -> Roots:
    root_dir, checkpoint_root = (_directory(extras, name) for name in ("root_dir", "checkpoint_root"))
    return Roots(root_dir or DEFAULT_ROOT_DIR, checkpoint_root)


def _directory(extras: Mapping[str, Any], name: str) -> str | None:
    path = optional_line(extras, name)
    if path and ("$" in path or (path.startswith("~") and path[1:2] not in ("", "/"))):
        raise InvalidJob(
            f"The connection's {name} is not expanded. Write the path in full, or start with ~/."
        )
    return path
