"""All jobs, a page at a time, and what they add up to for each DAG."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import urlencode

from airflow_provider.ui.records import ShownJob, TaskRecord, gpu_hours

PAGE_SIZE = 50
DEFAULT_DAYS = 30


@dataclass(frozen=True)
class Selection:
    page: int = 1
    # 0 for all time.
    days: int = DEFAULT_DAYS
    dag: str = ""

    def link(self, **changes: Any) -> str:
        return "?" + urlencode(asdict(replace(self, **{"page": 1, **changes})))


@dataclass(frozen=True)
class DagTotal:
    dag_id: str
    jobs: int
    live: int
    gpu_hours: float


@dataclass(frozen=True)
class Listing:
    """`totals` has the largest first, and `jobs` the newest."""

    totals: list[DagTotal]
    jobs: list[ShownJob]
    page: int
    pages: int
    damaged: int

    @classmethod
    def of(cls, tasks: list[TaskRecord], selection: Selection, now: float) -> "Listing":
        by_dag: dict[str, list[ShownJob]] = defaultdict(list)
        hours: dict[str, float] = defaultdict(float)
        for task in tasks:
            if jobs := task.jobs(now):
                by_dag[task.key.dag_id] += jobs
                hours[task.key.dag_id] += gpu_hours(task, jobs)
        totals = [
            DagTotal(dag_id, len(jobs), sum(job.is_live for job in jobs), hours[dag_id])
            for dag_id, jobs in by_dag.items()
        ]
        chosen = [job for dag_id, jobs in by_dag.items() if selection.dag in ("", dag_id) for job in jobs]
        chosen.sort(key=lambda shown: (-shown.job.submitted_at, shown.job.name))
        pages = max(1, math.ceil(len(chosen) / PAGE_SIZE))
        page = min(selection.page, pages)
        return cls(
            totals=sorted(totals, key=lambda total: (-total.gpu_hours, total.dag_id)),
            jobs=chosen[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
            page=page,
            pages=pages,
            damaged=sum(task.is_damaged for task in tasks),
        )
