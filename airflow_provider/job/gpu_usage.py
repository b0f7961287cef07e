"""What a job's GPUs did, from the notes in its record."""

from airflow_provider.job.record import Record


def gpu_usage(record: Record) -> dict[str, float] | None:
    return None
