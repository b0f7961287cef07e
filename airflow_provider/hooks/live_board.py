"""Where a watcher posts what it sees of a job, for the job page. A failure to post never harms the job."""

import logging
from dataclasses import dataclass
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.xcom import XCom

from airflow_provider.job.stored import from_json, to_json
from airflow_provider.lifecycle.history import LIVE_KEY, Live

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveBoard:
    # Nothing is posted without one.
    task_instance: Any = None

    def load(self, job: str) -> Live:
        try:
            stored = XCom.get_one(key=LIVE_KEY, **self._ids) if self.task_instance else None
        except AirflowRuntimeError as error:
            log.debug("Could not read what the job page shows: %s", error)
            stored = None
        return from_json(Live, stored).turned_to(job) if stored else Live(job)

    def post(self, live: Live) -> None:
        try:
            if self.task_instance:
                XCom.set(LIVE_KEY, to_json(live), **self._ids)
        except AirflowRuntimeError as error:
            log.debug("Could not update the job page: %s", error)

    @property
    def _ids(self) -> dict[str, Any]:
        return {
            name: getattr(self.task_instance, name) for name in ("dag_id", "run_id", "task_id", "map_index")
        }
