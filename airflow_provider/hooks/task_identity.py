"""What names a task instance in Airflow's calls and tables."""

from typing import Any

ID_FIELDS = ("dag_id", "run_id", "task_id", "map_index")


def ids_of(task_instance: Any) -> dict[str, Any]:
    return {name: getattr(task_instance, name) for name in ID_FIELDS}
