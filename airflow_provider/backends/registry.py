"""From a connection to its backend. Only the one in use is imported."""

from importlib import import_module

from airflow_provider.backends.base import Backend
from airflow_provider.backends.connection import ConnectionFields
from airflow_provider.backends.services import Services


def backend_for(connection: ConnectionFields, services: Services) -> Backend:
    """Does no I/O."""
    module = import_module(f"{__package__}.{connection.backend}.connection")
    backend: Backend = module.connect(connection, services)
    return backend
