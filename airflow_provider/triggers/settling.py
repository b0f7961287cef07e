"""Keep a task from resuming before the worker that deferred it has left.

The executor reports that worker's exit under the same key as the next stint. If the task is queued again
by then, the scheduler reads the report as "killed externally", and fails the task.
"""

from airflow.triggers.base import BaseTrigger

SETTLE_SECONDS = 5.0


def triggerer_of(trigger: BaseTrigger) -> str | None:
    """`None` under `dag.test()`, which has no triggerer and no executor."""
    job_id = getattr(trigger, "triggerer_job_id", None)
    return None if job_id is None else str(job_id)


def settle_seconds(trigger: BaseTrigger) -> float:
    return SETTLE_SECONDS if triggerer_of(trigger) else 0.0
