"""Tell where a trigger runs."""

from airflow.triggers.base import BaseTrigger


def is_in_triggerer(trigger: BaseTrigger) -> bool:
    """Under `dag.test()` a trigger has no id."""
    return trigger.trigger_id is not None
