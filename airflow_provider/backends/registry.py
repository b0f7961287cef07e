"""Which backend serves which type of connection."""

from importlib import import_module

from airflow_provider.backends.base import Backend
from airflow_provider.backends.connection import LOCAL_TYPE, ConnectionFields
from airflow_provider.backends.services import Services

# Each folder has a `connection.connect`. Only the one in use is imported.
FOLDERS = {
    "slurm": "slurm",
    "ssh": "slurm",
    LOCAL_TYPE: "local",
    "dgx_cloud": "dgx_cloud",
    "lepton": "lepton",
}


def backend_for(connection: ConnectionFields, services: Services) -> Backend:
    """Does no I/O."""
    module = import_module(f"{__package__}.{FOLDERS[connection.conn_type]}.connection")
    backend: Backend = module.connect(connection, services)
    return backend
