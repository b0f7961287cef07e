"""The `gpujobs_local` connection."""

from airflow.sdk import Connection

from airflow_provider.backends.base import Backend
from airflow_provider.backends.containers.setup import ContainerSettings
from airflow_provider.backends.local.backend import LocalBackend
from airflow_provider.hooks.base import JobHook, optional_line, roots
from airflow_provider.hooks.words import words_of


class LocalHook(JobHook):
    """Runs jobs on the machine of the Airflow worker. It needs no connection."""

    conn_type = "gpujobs_local"
    accepted_conn_types = ("gpujobs_local",)
    hook_name = "GPU jobs on this machine"

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        extras = cls._extras(connection) if connection else {}
        containers = ContainerSettings(
            container_runtime=optional_line(extras, "container_runtime"),
            docker_command=tuple(words_of(extras, "docker_command")),
            docker_options=tuple(words_of(extras, "docker_options")),
        )
        return LocalBackend(roots(extras), containers)
