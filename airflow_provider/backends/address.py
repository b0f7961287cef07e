"""Where a job runs, as one text that task state and triggers keep. This is a stored format.

It is None for this machine, the id of an Airflow connection, or JSON with what a profile adds to one or
says in its place. So a job is found again whatever becomes of the profile. It never holds a secret.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from airflow_provider.backends.connection import ConnectionFields
from airflow_provider.backends.kinds import BACKEND_FOR_TYPE, LOCAL_TYPE
from airflow_provider.job.errors import InvalidJob

# No id of an Airflow connection holds this.
_MARK = "{"


@dataclass(frozen=True)
class Address:
    conn_id: str | None = None
    conn_type: str | None = None
    host: str = ""
    port: int | None = None
    login: str = ""
    extras: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Text from a form must not be able to spell a connection, which can name a program to run.
        if self.conn_id and self.conn_id.startswith(_MARK):
            raise InvalidJob("conn_id must be the id of an Airflow connection.")

    @classmethod
    def read(cls, text: str | None) -> Self:
        return cls(**json.loads(text)) if text and text.startswith(_MARK) else cls(text)

    @property
    def text(self) -> str | None:
        is_plain = not self.extras and (self.conn_id is not None or self.conn_type in (None, LOCAL_TYPE))
        given = {name: value for name, value in vars(self).items() if value or name == "conn_id"}
        return self.conn_id if is_plain else json.dumps(given, sort_keys=True)

    @property
    def label(self) -> str:
        return self.conn_id or self.host

    def resolve(self, find: Callable[[str], ConnectionFields]) -> ConnectionFields:
        """`find` looks up an Airflow connection."""
        if self.conn_id is None:
            conn_type = self.conn_type or LOCAL_TYPE
            return ConnectionFields(conn_type, self.host, self.port, self.login, extras=self.extras)
        found = find(self.conn_id)
        if found.conn_type not in BACKEND_FOR_TYPE:
            known = ", ".join(BACKEND_FOR_TYPE)
            raise InvalidJob(
                f"Connection {self.conn_id!r} has the type {found.conn_type!r}. Jobs run on: {known}."
            )
        return replace(found, extras={**found.extras, **self.extras})
