"""Which hook serves which type of connection."""

from airflow_provider.backends.base import Backend
from airflow_provider.hooks.base import JobHook, find_connection
from airflow_provider.hooks.dgx_cloud import DGXCloudHook
from airflow_provider.hooks.lepton import LeptonHook
from airflow_provider.hooks.local import LocalHook
from airflow_provider.hooks.slurm import SlurmHook
from airflow_provider.job.errors import InvalidJob

_HOOKS: tuple[type[JobHook], ...] = (SlurmHook, LocalHook, DGXCloudHook, LeptonHook)
HOOK_FOR_TYPE = {conn_type: hook for hook in _HOOKS for conn_type in hook.accepted_conn_types}


def connect(conn_id: str | None, required_type: str | None = None) -> Backend:
    """No connection means this machine."""
    connection = find_connection(conn_id) if conn_id is not None else None
    conn_type = required_type or (connection.conn_type if connection else LocalHook.conn_type)
    if conn_type not in HOOK_FOR_TYPE:
        known = ", ".join(HOOK_FOR_TYPE)
        raise InvalidJob(f"Connection {conn_id!r} has the type {conn_type!r}. Jobs run on: {known}.")
    return HOOK_FOR_TYPE[conn_type].backend(connection)
