"""The buttons on a job task's page. Airflow asks for them on the worker, after each stint."""

from typing import TYPE_CHECKING

from airflow.sdk import BaseOperator, BaseOperatorLink, conf

from airflow_provider.page_paths import TaskKey, root_of, tab_path

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey


class JobPageLink(BaseOperatorLink):
    name = "Job page"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        index = -1 if ti_key.map_index is None else ti_key.map_index
        task = TaskKey(ti_key.dag_id, ti_key.run_id, ti_key.task_id, index)
        return root_of(conf.get("api", "base_url", fallback="")) + tab_path(task)


class ConsoleLink(BaseOperatorLink):
    """The connection's dashboard, or else the vendor's console. Airflow shows no button for an empty link."""

    name = "Console"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        return getattr(operator, "console_url", None) or ""
