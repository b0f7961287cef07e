"""The trigger of LeptonJobOperator."""

from airflow_provider.triggers.job import JobTrigger


class LeptonJobTrigger(JobTrigger):
    """Waits for a Lepton job."""
