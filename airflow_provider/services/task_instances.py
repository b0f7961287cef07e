"""Record a task instance's jobs for the pages, and ask whether a task instance still wants its job."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.observability import stats
from pydantic import ValidationError

from airflow_provider.backends.base import Backend
from airflow_provider.backends.connection import ConnectionAddress
from airflow_provider.compat.runtime import (
    NEVER_EXPIRE,
    XCom,
    is_running_uncleared,
    set_progress_xcom,
    task_state,
)
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.identity import JobRef, Owner
from airflow_provider.job.record import SECONDS_PER_HOUR
from airflow_provider.job.record_lines import signal_name
from airflow_provider.job.result import CachedFrom, FailureResult, JobFailed
from airflow_provider.job.serialization import from_json, to_json
from airflow_provider.job.status import TASK_ONGOING_STATES, Failure, JobStatus, State
from airflow_provider.job.wall_time import Activity, TimedJob, job_phases, seconds_in
from airflow_provider.lifecycle.element_metrics import read_rest_of_elements
from airflow_provider.lifecycle.history import (
    ERROR_KEY,
    HISTORY_KEY,
    LIVE_KEY,
    SCRIPTS_KEY,
    WATCHED_KEY,
    WORKER,
    History,
    LiveStatus,
    PastJob,
    ReusedJob,
    TaskError,
    pack_scripts,
    read_rest_of_events,
    read_rest_of_metrics,
    with_seen_spans,
)
from airflow_provider.lifecycle.state import TaskState
from airflow_provider.services.connections import dashboard_url, resolve

log = logging.getLogger(__name__)

_ID_FIELDS = ("dag_id", "run_id", "task_id", "map_index")
# An XCom backend may keep its values in an object store.
XCOM_UNREACHABLE = (AirflowRuntimeError, OSError)


def ids_of(task_instance: Any) -> dict[str, Any]:
    """Return the ids of a task instance, as keyword arguments for XCom's methods."""
    return {name: getattr(task_instance, name) for name in _ID_FIELDS}


def is_task_live(owner: Owner) -> bool:
    """Whether the task instance that owns a job still wants it, as far as a worker can tell."""
    state = task_state(owner.dag_id, owner.run_id, owner.task_id, owner.map_index)
    if state is None:
        # A worker cannot see whether a task was reset or cleared, only whether its run has had a clear.
        return is_running_uncleared(owner.dag_id, owner.run_id)
    return state in (*TASK_ONGOING_STATES, "restarting")


@dataclass(frozen=True)
class LiveStatusStore:
    """Keeps the LiveStatus of a task's job in an XCom. A failure here never fails the task."""

    # Without a task instance, nothing is stored.
    task_instance: Any = None
    _cancel_reasons: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    def load(self, job: str) -> LiveStatus:
        """Return the stored status for the job of this name, or an empty one."""
        try:
            stored = XCom.get_one(key=LIVE_KEY, **ids_of(self.task_instance)) if self.task_instance else None
            return from_json(LiveStatus, stored).for_job(job) if stored else LiveStatus(job)
        except (*XCOM_UNREACHABLE, ValidationError) as error:
            log.debug("Could not read what the job page shows: %s", error)
            return LiveStatus(job)

    def post_cancel(self, job: str, reason: str) -> None:
        """Show the job as cancelled, unless it has already ended. Only its real end replaces that."""
        # A killed worker polls on until SIGKILL, and a job may take longer than that to stop.
        self._cancel_reasons[job] = reason
        self._show_cancel(self.load(job))

    def post_end(self, backend: Backend, job: JobRef, live: LiveStatus, member: str | None = None) -> None:
        """Post `live` with the last metrics of a job that has ended, and log the warnings that are due."""
        if indices := live.plotted_elements:
            curves = read_rest_of_elements(backend, job, live.element_metrics, indices)
            self.post(replace(live, element_metrics=curves))
            return
        live = read_rest_of_metrics(backend, job, live, member)
        live, warnings = read_rest_of_events(backend, job, live, member).having_warned(WORKER)
        for warning in warnings:
            log.warning("%s", warning)
        self.post(live)

    def post_failure(self, job: str, cause: FailureResult | None, member: str | None = None) -> None:
        """Show a result's `failure` on the page of a member, which has no history of the job."""
        live = self.load(job)
        if cause and live.status:
            failure = from_json(
                Failure, {**cause, "member": member, "signal": signal_name(cause["exit_code"])}
            )
            self.post(replace(live, status=replace(live.status, failure=failure)))

    def post(self, live: LiveStatus) -> None:
        if not self._hides_cancel(live):
            self._write(live)
        # A signal handler may also have cancelled the job between the check and the write.
        self._show_cancel(live)

    def _hides_cancel(self, live: LiveStatus) -> bool:
        return live.job in self._cancel_reasons and live.status is not None and live.status.state.is_live

    def _show_cancel(self, live: LiveStatus) -> None:
        if self._hides_cancel(live):
            self._write(live.cancelled(self._cancel_reasons[live.job], time.time()))

    def _write(self, live: LiveStatus) -> None:
        try:
            if self.task_instance:
                set_progress_xcom(LIVE_KEY, to_json(live), **ids_of(self.task_instance))
        except XCOM_UNREACHABLE as error:
            log.debug("Could not update the job page: %s", error)


class XComHistoryRecorder:
    """Records a task instance's jobs and scripts in its task state, and emits each job's metrics."""

    def __init__(self, context: Context, connect: Callable[[str | None], Backend]) -> None:
        self._ti = context["ti"]
        self._store = context["task_state_store"]
        self._connect = connect
        self._history: History | None = None
        self._requested_gpus = 0
        self.console_url: str | None = None
        self.live_store = LiveStatusStore(self._ti)

    def note_scripts(self, scripts: Mapping[str, str]) -> None:
        """Store the scripts of the job that is being submitted."""
        self._write(SCRIPTS_KEY, pack_scripts(scripts))

    def note_gpus(self, requested: int) -> None:
        """Remember how many GPUs the job that is being submitted asks for."""
        self._requested_gpus = requested

    def note_watched(self, job: JobRef) -> None:
        """Store the name of the job that a sensor watches."""
        self._write(WATCHED_KEY, job.name)

    def note_error(self, error: GpuJobsError, mask: Callable[[str], str]) -> None:
        """Store why this try fails, unless the cause is part of its job's status."""
        if not (isinstance(error, JobFailed) and error.failure):
            self._write(ERROR_KEY, to_json(TaskError.of(self._ti.try_number, mask(str(error)))))

    def note_submit(self, state: TaskState) -> None:
        """Add a submitted job to the history, unless it is there already."""
        if not state.job.job_id:
            return
        if (job := self._load().find(state.job.name)) is None:
            job = self._new_job(state)
            self._history = self._history and replace(self._history, person=state.info.people.person)
            self._save(job)
        self.console_url = job.console_url

    def note_end(self, job: JobRef, status: JobStatus) -> None:
        """Store how a job ended. A second call for the same job changes nothing."""
        past = self._load().find(job.name)
        if past is None or not past.status.state.is_live:
            return
        live, now = self.live_store.load(job.name), time.time()
        status = replace(with_seen_spans(status, live.status, now), failures={})
        # The history has up to 100 jobs, and only the LiveStatus needs to know which elements have plots.
        kept = replace(status, elements=status.elements and replace(status.elements, plotted=()))
        self._save(past := replace(past, status=kept, seen_at=now, ended_in_try=self._ti.try_number))
        if not past.builds_environment:
            self._emit_metrics(past)
        if past.try_number == self._ti.try_number or status.state is not State.CANCELLED:
            self.live_store.post_end(self._connect(past.conn_id), job, live.having_seen(status, now))

    def note_reuse(self, origin: CachedFrom) -> None:
        """Store whose result the task returns in place of a job."""
        history = replace(self._load(), reused=ReusedJob(**origin))
        if self._history is not None:
            self._history = history
            self._write(HISTORY_KEY, to_json(history))

    def note_cancel(self, job: JobRef, reason: str) -> None:
        """Show the job as cancelled, but leave the history open: a retry may find that it had succeeded."""
        self.live_store.post_cancel(job.name, reason)

    def _new_job(self, state: TaskState) -> PastJob:
        job_id = str(state.job.job_id)
        return PastJob(
            name=state.job.name,
            run_dir=str(state.job.run_dir),
            job_id=job_id,
            conn_id=state.conn_id,
            try_number=state.try_number,
            resume=state.resumes,
            submitted_at=state.info.created_at,
            status=JobStatus(State.PENDING, job_id),
            seen_at=time.time(),
            commit=state.info.commit,
            code_digest=state.info.code_digest,
            console_url=self._dashboard(state) or self._connect(state.conn_id).console_url(job_id),
            detached=state.info.detached,
            is_array=state.info.array is not None,
            recovery=state.recoveries,
            recovers_from=state.recovers_from,
            builds_environment=state.build is not None,
            requested_gpus=0 if state.build else self._requested_gpus,
        )

    def _dashboard(self, state: TaskState) -> str | None:
        ids = {"job_id": str(state.job.job_id), "name": state.job.name}
        try:
            template = resolve(state.conn_id).line("dashboard_url")
            return dashboard_url(template, ids | self._tags) if template else None
        except GpuJobsError as error:
            log.warning("The task has no link to a dashboard. %s", error)
            return None

    @property
    def _tags(self) -> dict[str, str]:
        return {"dag_id": self._ti.dag_id, "task_id": self._ti.task_id}

    def _emit_metrics(self, job: PastJob) -> None:
        status = job.status
        tags = {
            **self._tags,
            "conn_id": ConnectionAddress.read(job.conn_id).label,
            "state": status.state.value,
        }
        phases = job_phases(TimedJob(status, job.submitted_at, job.seen_at))
        queued = seconds_in(phases, Activity.QUEUED)
        ran = seconds_in(phases, Activity.STARTING, Activity.RUNNING, Activity.STOPPING)
        stats.timing("gpujobs.queue_time", timedelta(seconds=queued), tags=tags)
        stats.timing("gpujobs.run_time", timedelta(seconds=ran), tags=tags)
        stats.gauge("gpujobs.gpu_hours", status.gpu_hours, tags=tags)
        stats.incr("gpujobs.gpu_seconds", round(status.gpu_hours * SECONDS_PER_HOUR), tags=tags)

    def _load(self) -> History:
        if self._history is None:
            try:
                stored = self._store.get(HISTORY_KEY)
                self._history = from_json(History, stored) if stored else History()
            except ValidationError as error:
                log.warning("The job page's history is damaged, and starts anew: %s", error)
                self._history = History()
            except AirflowRuntimeError as error:
                log.warning("Could not read the job page's history: %s", error)
        return self._history or History()

    def _save(self, job: PastJob) -> None:
        # What could not be read must not be overwritten.
        if self._history is not None:
            self._history = self._history.with_job(job)
            self._write(HISTORY_KEY, to_json(self._history))

    def _write(self, key: str, value: Any) -> None:
        try:
            self._store.set(key, value, retention=NEVER_EXPIRE)
        except AirflowRuntimeError as error:
            log.warning("Could not update the job page: %s", error)
