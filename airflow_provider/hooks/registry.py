"""From where a job runs to its backend, with Airflow's services."""

from airflow_provider.backends.base import Backend
from airflow_provider.backends.registry import backend_for
from airflow_provider.backends.services import Services
from airflow_provider.hooks.connections import resolve
from airflow_provider.hooks.ledger import LedgerVariable
from airflow_provider.hooks.staging import StagingBucket

SERVICES = Services(LedgerVariable, StagingBucket)


def connect(address: str | None, required_type: str | None = None) -> Backend:
    return backend_for(resolve(address, required_type), SERVICES)
