"""Run a job on this machine."""

from airflow_provider.operators.base import BaseJobOperator


class LocalJobOperator(BaseJobOperator):
    """Runs a job as detached processes on the worker's machine. It needs no connection."""

    required_conn_type = "gpujobs_local"
    trigger_path = "airflow_provider.triggers.local.LocalJobTrigger"
