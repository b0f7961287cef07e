"""The `slurm` connection. An `ssh` connection works too."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Connection

from airflow_provider.backends.base import Backend
from airflow_provider.backends.containers.setup import ContainerSettings
from airflow_provider.backends.shell.base import Shell
from airflow_provider.backends.shell.process import ProcessShell
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.backends.slurm.backend import SlurmBackend
from airflow_provider.backends.slurm.settings import SlurmSettings
from airflow_provider.hooks.base import JobHook, optional_line, roots
from airflow_provider.hooks.words import words_of
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_duration, parse_text


class SlurmHook(JobHook):
    """Reaches a Slurm cluster over SSH or, if the connection has no host, on this machine."""

    conn_type = "slurm"
    accepted_conn_types = ("slurm", "ssh")
    hook_name = "Slurm"
    default_conn_name = "slurm_default"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__(conn_id)

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        if connection is None:
            raise InvalidJob("conn_id is empty. Name a connection of the type 'slurm' or 'ssh'.")
        extras = cls._extras(connection)
        containers = ContainerSettings(optional_line(extras, "container_runtime"))
        return SlurmBackend(_shell(connection, extras), roots(extras), _settings(extras), containers)


def _shell(connection: Connection, extras: Mapping[str, Any]) -> Shell:
    prefix = words_of(extras, "command_prefix")
    if not (connection.host or "").strip():
        return ProcessShell(prefix)
    # Only those who connect wait for paramiko's import.
    from airflow_provider.backends.shell.ssh import SshShell

    host = str(connection.host)
    settings = SshSettings.from_fields(host, connection.port, connection.login, connection.password, extras)
    return SshShell(settings, prefix)


def _login_setup(value: object) -> str:
    lines = value if isinstance(value, list) else [value]
    return "\n".join(parse_text("The connection's login_setup", line) for line in lines).replace("\r", "")


def _settings(extras: Mapping[str, Any]) -> SlurmSettings:
    return SlurmSettings(
        account=optional_line(extras, "account"),
        partition=optional_line(extras, "partition"),
        qos=optional_line(extras, "qos"),
        clusters=optional_line(extras, "clusters"),
        login_setup=_login_setup(extras.get("login_setup", "")),
        lost_after=parse_duration(
            "The connection's lost_after", extras.get("lost_after", SlurmSettings.lost_after)
        ),
    )
