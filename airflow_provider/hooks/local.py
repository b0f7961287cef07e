"""The `gpujobs_local` connection."""

from airflow.sdk import Connection

from airflow_provider.backends.base import Backend
from airflow_provider.backends.containers.setup import ContainerSettings
from airflow_provider.backends.local.backend import LocalBackend
from airflow_provider.hooks.base import JobHook, roots


class LocalHook(JobHook):
    """Runs jobs on the machine of the Airflow worker. It needs no connection."""

    conn_type = "gpujobs_local"
    accepted_conn_types = ("gpujobs_local",)
    hook_name = "GPU jobs on this machine"

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        return LocalBackend(roots(cls._extras(connection) if connection else {}), ContainerSettings())
