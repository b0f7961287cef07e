"""The trigger of SlurmJobOperator."""

from airflow_provider.triggers.job import JobTrigger


class SlurmJobTrigger(JobTrigger):
    """Waits for a Slurm job."""
