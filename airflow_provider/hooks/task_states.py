"""Ask Airflow what state a task instance is in."""

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance


def task_state(dag_id: str, run_id: str, task_id: str, map_index: int) -> str | None:
    """`None` for a task that was cleared or deleted. Raises AirflowRuntimeError without an answer."""
    states = RuntimeTaskInstance.get_task_states(
        dag_id, task_ids=[task_id], run_ids=[run_id], map_index=map_index
    )
    return next(iter(states.get(run_id, {}).values()), None)
