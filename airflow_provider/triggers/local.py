"""The trigger of LocalJobOperator."""

from airflow_provider.triggers.job import JobTrigger


class LocalJobTrigger(JobTrigger):
    """Waits for a local job. The triggerer must see the same `root_dir` as the worker."""
