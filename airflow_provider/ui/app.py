"""The two routes. Airflow mounts them with no login, so they ask for it themselves."""

import time
from typing import Annotated

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.configuration import conf
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse

from airflow_provider.page_paths import TaskKey, root_of
from airflow_provider.ui import pages
from airflow_provider.ui.access import readable_dags
from airflow_provider.ui.listing import DEFAULT_DAYS, Selection
from airflow_provider.ui.reading import dags_with_jobs, read_task, read_tasks

SECONDS_PER_DAY = 86400

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])
_may_read_logs = Depends(requires_access_dag("GET", DagAccessEntity.TASK_LOGS))


@app.get("/dags/{dag_id}/job", dependencies=[_may_read_logs])
def job_page(dag_id: str, run_id: str, task_id: str, map_index: str = "") -> HTMLResponse:
    # For a task that is not mapped, the UI leaves "{MAP_INDEX}" as it is.
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else -1
    with create_session(scoped=False) as session:
        task = read_task(session, TaskKey(dag_id, run_id, task_id, index))
    return _page(pages.job_page(task, time.time()))


@app.get("/jobs")
def list_page(
    user: GetUserDep,
    page: Annotated[int, Query(ge=1)] = 1,
    days: Annotated[int, Query(ge=0, le=3650)] = DEFAULT_DAYS,
    dag: str = "",
) -> HTMLResponse:
    now = time.time()
    with create_session(scoped=False) as session:
        dag_ids = readable_dags(session, user, dags_with_jobs(session))
        tasks = read_tasks(session, dag_ids, since=now - days * SECONDS_PER_DAY if days else 0)
    root = root_of(conf.get("api", "base_url", fallback=""))
    return _page(pages.list_page(tasks, Selection(page, days, dag), now, root))


@app.exception_handler(HTTPException)
def refusal(request: Request, error: HTTPException) -> HTMLResponse:
    return _page(pages.refusal_page(error.status_code), error.status_code)


def _page(html: str, status: int = 200) -> HTMLResponse:
    return HTMLResponse(html, status, pages.HEADERS)
