"""Keep a task from resuming before the worker that deferred it has left.

The executor reports that worker's exit under the same key as the next stint. If the task is queued again
by then, the scheduler reads the report as "killed externally", and fails the task.
"""

from airflow.triggers.base import BaseTrigger

from airflow_provider.triggers.whereabouts import is_in_triggerer

SETTLE_SECONDS = 5.0


def settle_seconds(trigger: BaseTrigger) -> float:
    """Under `dag.test()` there is no executor."""
    return SETTLE_SECONDS if is_in_triggerer(trigger) else 0.0
