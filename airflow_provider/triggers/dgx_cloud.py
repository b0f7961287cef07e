"""The trigger of DGXCloudJobOperator."""

from airflow_provider.triggers.job import JobTrigger


class DGXCloudJobTrigger(JobTrigger):
    """Waits for a DGX Cloud job."""
