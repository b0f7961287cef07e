"""The buttons on a job task's page. Airflow asks for them on the worker, after each stint."""

from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from airflow.sdk import BaseOperator, BaseOperatorLink, conf

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey


class JobPageLink(BaseOperatorLink):
    name = "Job page"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        prefix = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")
        dag, run, task = (quote(each, safe="") for each in (ti_key.dag_id, ti_key.run_id, ti_key.task_id))
        index = (
            f"/mapped/{ti_key.map_index}" if ti_key.map_index is not None and ti_key.map_index >= 0 else ""
        )
        return f"{prefix}/dags/{dag}/runs/{run}/tasks/{task}{index}/plugin/gpu-job"


class ConsoleLink(BaseOperatorLink):
    """The connection's dashboard, or else the vendor's console. Airflow shows no button for an empty link."""

    name = "Console"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        return getattr(operator, "console_url", None) or ""
