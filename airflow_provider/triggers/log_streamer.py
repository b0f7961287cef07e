"""Follow one job inside a trigger: copy its log into the task's, update its page, and save the progress.

A `TriggerLogStreamer` polls through the connection's shared watcher (watcher.py), and gives each answer to a
`JobMonitor` (lifecycle/monitor.py). Airflow answers one call at a time, so in a crowd the logs go first.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.triggers.base import BaseTrigger

from airflow_provider.compat.runtime import (
    XCom,
    is_in_triggerer,
    is_try_replaced,
    set_progress_xcom,
    wait_for_log_socket,
)
from airflow_provider.job.serialization import from_json, to_json
from airflow_provider.job.status import Cancellation, JobStatus, State
from airflow_provider.lifecycle.history import LiveStatus
from airflow_provider.lifecycle.interface import WatchResult, WatchStep
from airflow_provider.lifecycle.log_lines import LogPosition
from airflow_provider.lifecycle.monitor import JobMonitor, MonitorProgress
from airflow_provider.lifecycle.polling import PollRequest, PollResult
from airflow_provider.services.task_instances import XCOM_UNREACHABLE, LiveStatusStore, ids_of
from airflow_provider.triggers.watcher import (
    WriteRateLimiter,
    executors_of,
    freeze_loaded_objects,
    watcher_for,
)

log = logging.getLogger(__name__)

XCOM_KEY = "gpujobs_progress"

# After this many lines, another job gets to use the thread that writes logs.
_LINES_AT_ONCE = 50
# Airflow leaves a trigger's `triggerer_job_id` empty. A triggerer runs all its triggers in one process.
_TRIGGERER_ID = secrets.token_hex(8)
# A round that is this late may have been frozen for so long that Airflow moved the trigger.
_LATE_SECONDS = 5
# Airflow ends a trigger that it moved well within this time.
_MOVED_WAIT_SECONDS = 30
# If this many triggers are already taking their jobs over, the next one first asks whether its job can wait.
TAKEOVERS_AT_ONCE = 10
# It gets that answer within this time, whatever its poll interval.
_FIRST_POLL_SECONDS = 2
# Jobs that can wait are taken over at this rate, a little below what Airflow manages with 1,000 triggers.
_TAKEOVERS_PER_SECOND = 6
_WRITE_LIMITER = WriteRateLimiter()

# Gives a reason to cancel a live job that its own status does not show.
FindCause = Callable[[JobStatus], Awaitable[Cancellation | None]]


class TriggerLogStreamer:
    """Follows one job for a trigger: streams its log, updates the job page, and saves how far it has come."""

    def __init__(self, trigger: BaseTrigger, watch: WatchStep, find_cause: FindCause | None = None) -> None:
        self._trigger = trigger
        self._find_cause = find_cause
        self._live_store = LiveStatusStore(trigger.task_instance)
        self.watch = watch
        self.trigger_progress = self._saved = TriggerProgress(watch.job.name)
        self._has_failed_to_save = False
        self._executors = executors_of(watch.conn_id)
        # A member's trigger lives on after its job.
        self._ends_with_job = watch.member is None

    async def follow(self) -> WatchResult:
        """Poll until the job has ended."""
        if is_in_triggerer(self._trigger):
            freeze_loaded_objects()
        watch, startup = self.watch, self._executors.startup
        last_poll = await self._poll_until_turn() if startup.backlog >= TAKEOVERS_AT_ONCE else None
        monitor = await startup.run(self._start_monitor, last_poll)
        last_round, last_status = time.time(), None
        while not monitor.result:
            poll_result = await watcher_for(watch.conn_id).poll(
                self._poll_request(monitor), monitor.poll_interval(time.time())
            )
            # An outage makes each round late, and leaves nothing to relay. So the check waits for its end.
            is_late = not poll_result.error and time.time() - last_round > watch.poll_interval + _LATE_SECONDS
            # One slow poll makes all jobs late, and so many checks would keep running jobs from their logs.
            # A new status is never skipped, since it may stop one of the monitor's timers.
            is_idle = poll_result.status == last_status and _awaits_first_start(last_status)
            if is_late and is_idle and self._is_airflow_busy:
                continue
            last_status = poll_result.status
            if is_late and await self._holder() not in (None, _TRIGGERER_ID):
                monitor = await self._wait_after_move()
                continue
            # Set this after the check. With many triggers it is slow, and would make every next round late.
            last_round = last_round if poll_result.error else time.time()
            if self._find_cause and poll_result.status and poll_result.status.state.is_live:
                monitor.outside_cause = monitor.outside_cause or await self._find_cause(poll_result.status)
            await self._write_lines(monitor.update(poll_result, time.time()))
            # After an error there was no check, and a write could take the job from its new triggerer.
            if not poll_result.error:
                await self._save_updates(monitor, poll_result.status)
            elif monitor.has_unposted_outage:
                await self._post_outage(monitor)
        return replace(monitor.result, erasable_from=self.trigger_progress.first_shown_by.get(_TRIGGERER_ID))

    async def _poll_until_turn(self) -> "_LivePoll | None":
        """Poll only the status, until the job leaves the queue or Airflow has time for its takeover.

        A takeover needs two XCom calls, and Airflow answers about 35 a second. A job that has never
        run has no log and no curves, so in a crowd it lets the others go first.
        """
        watcher, interval = watcher_for(self.watch.conn_id), self.watch.poll_interval
        request, began = PollRequest(self.watch.job), time.monotonic()
        answer = await watcher.poll(request, min(interval, _FIRST_POLL_SECONDS))
        if _awaits_first_start(answer.status):
            line = f"Job {self.watch.job.job_id} is queued. The triggerer is busy, so the details come later."
            await self._write_lines([line])
        # The rest of the crowd may arrive during the first rounds.
        while _awaits_first_start(answer.status) and (
            time.monotonic() - began < 2 * interval or not self._has_time_for_queued_job
        ):
            answer = await watcher.poll(request, interval)
        # What ends the watch must be seen together with the log and reach the page, so that is polled again.
        status = answer.status
        goes_on = status and status.state.is_live and not (self.watch.until_ready and status.serves_at)
        return _LivePoll(answer, time.time()) if goes_on else None

    @property
    def _takeovers_per_round(self) -> int:
        return max(TAKEOVERS_AT_ONCE, int(self.watch.poll_interval * _TAKEOVERS_PER_SECOND))

    @property
    def _has_time_for_queued_job(self) -> bool:
        """Whether this round has room for another takeover, and no running job waits for its first page."""
        since_postponed = time.monotonic() - self._executors.xcom.last_postponed_at
        has_room = self._executors.startup.backlog < self._takeovers_per_round
        return has_room and since_postponed > 1.5 * self.watch.poll_interval

    @property
    def _is_airflow_busy(self) -> bool:
        """Whether a write would delay a log: that of a job that awaits its takeover, or this job's own."""
        return max(self._executors.startup.backlog, self._executors.xcom.backlog) > self._takeovers_per_round

    async def post_cancel(self, cancellation: Cancellation) -> None:
        """Show the cancel on the job page. No worker comes back to a task that was marked."""
        await self._executors.xcom.run(self._live_store.post_cancel, self.watch.job.name, cancellation.reason)

    def _poll_request(self, monitor: JobMonitor) -> PollRequest:
        """Return the monitor's request, but leave the end of the log to the worker.

        Airflow closes the log of a trigger that has fired, even with lines still on their way to it.
        """
        return replace(
            monitor.poll_request,
            skip_log_if_ended=self._ends_with_job and self.trigger_progress.worker_shows_end,
        )

    async def _save_updates(self, monitor: JobMonitor, status: JobStatus | None) -> None:
        """Write a new state to XCom at once. The log position and the curves wait for the rate limiter."""
        progress, saved = monitor.progress, self._saved.progress
        self.trigger_progress = replace(self.trigger_progress, progress=progress)
        is_due = bool(monitor.result) or progress.has_new_timers_since(saved)
        needs_page = self.watch.relay_log and monitor.live is None
        if not is_due and self._is_airflow_busy:
            if needs_page and progress.has_run:
                self._executors.xcom.last_postponed_at = time.monotonic()
            return
        if needs_page:
            monitor.continue_page(await self._executors.xcom.run(self._load_page), status, time.time())
        # What is urgent goes first. A turn that is booked and then not needed would delay all other jobs.
        await self._post_live_update(monitor, only_urgent=not is_due)
        is_unsaved = progress != saved or self._has_failed_to_save
        if not is_due and (is_unsaved or monitor.has_live_update):
            is_due = _WRITE_LIMITER.take(self, time.monotonic())
            await self._post_live_update(monitor, only_urgent=not is_due)
        if is_due and is_unsaved and not (monitor.result and self._ends_with_job):
            await self._executors.xcom.run(self._save, self.trigger_progress)

    async def _post_live_update(self, monitor: JobMonitor, *, only_urgent: bool) -> None:
        if live := monitor.take_live_update(time.time(), only_urgent=only_urgent):
            await self._executors.xcom.run(self._live_store.post, live)

    async def _post_outage(self, monitor: JobMonitor) -> None:
        """Show on the job page that its news is old, unless another triggerer now keeps the page."""
        live = monitor.take_live_update(time.time(), only_urgent=True)
        if not live and _WRITE_LIMITER.take(self, time.monotonic()):
            live = monitor.take_live_update(time.time())
        # The same outage may hide an XCom backend. A trigger that keeps crashing would fail its task.
        with suppress(*XCOM_UNREACHABLE):
            if live and await self._holder() in (None, _TRIGGERER_ID):
                await self._executors.xcom.run(self._live_store.post, live)

    async def is_held_here(self) -> bool:
        """Whether this triggerer is the one that took the job over last."""
        return await self._holder() == _TRIGGERER_ID

    async def _holder(self) -> str | None:
        return (await self._executors.xcom.run(self._load)).holder

    async def _wait_after_move(self) -> JobMonitor:
        """Wait while another triggerer streams the log.

        If this trigger survives, Airflow has moved it back.
        """
        await asyncio.sleep(_MOVED_WAIT_SECONDS)
        return await self._executors.startup.run(self._restart_monitor)

    def _start_monitor(self, last_poll: "_LivePoll | None") -> JobMonitor:
        """Take the job over: continue from the saved progress, and save this triggerer as the holder.

        In a crowd the job was polled already. Then that write also holds what the poll has shown, and the
        page is loaded later, unless its curves can stop the job.
        """
        opened = self._load().opened_by(_TRIGGERER_ID)
        needs_page = self.watch.relay_log and (last_poll is None or self.watch.stops_on_nan)
        monitor = JobMonitor(
            self.watch, opened.progress, self._load_page() if needs_page else None, _TRIGGERER_ID
        )
        if last_poll:
            self._log(monitor.update(last_poll.answer, last_poll.at))
        self._save(replace(opened, progress=monitor.progress))
        return monitor

    def _restart_monitor(self) -> JobMonitor:
        """Take the job back for a trigger whose log file has stayed open."""
        self._save(replace(self._load(), holder=_TRIGGERER_ID))
        live = self._live_store.load(self.watch.job.name) if self.watch.relay_log else None
        return JobMonitor(self.watch, self.trigger_progress.progress, live, _TRIGGERER_ID)

    def _load_page(self) -> LiveStatus:
        # If this triggerer has had the same try before, it has now emptied its log file.
        return self._live_store.load(self.watch.job.name).without_warnings_of(_TRIGGERER_ID)

    def _load(self) -> "TriggerProgress":
        try:
            return load_trigger_progress(self._trigger.task_instance, self.watch.job.name)
        except AirflowRuntimeError as error:
            if not is_try_replaced(error):
                raise
            # No other triggerer watches a try that was cleared, so this one must stay and cancel its job.
            return replace(self.trigger_progress, holder=_TRIGGERER_ID)

    def _save(self, trigger_progress: "TriggerProgress") -> None:
        self.trigger_progress = self._saved = trigger_progress
        self._has_failed_to_save = not save_trigger_progress(self._trigger.task_instance, trigger_progress)

    async def _write_lines(self, lines: list[str]) -> None:
        for start in range(0, len(lines), _LINES_AT_ONCE):
            await self._executors.log.run(self._log, lines[start : start + _LINES_AT_ONCE])

    def _log(self, lines: list[str]) -> None:
        for line in lines:
            if is_in_triggerer(self._trigger):
                wait_for_log_socket()
            self._trigger.log.info("%s", line)


@dataclass(frozen=True)
class _LivePoll:
    """An answer that showed a job as live, and when it came."""

    answer: PollResult
    at: float


def _awaits_first_start(status: JobStatus | None) -> bool:
    return status is not None and status.state is State.PENDING and not (status.has_log or status.attempt)


@dataclass(frozen=True)
class TriggerProgress:
    """How far a trigger has come, kept in XCom for the next triggerer. This is a stored format."""

    job: str
    progress: MonitorProgress = field(default_factory=MonitorProgress)
    # For each triggerer, where in the job's log it began.
    first_shown_by: dict[str, LogPosition] = field(default_factory=dict)
    # The triggerer that took the job over last.
    holder: str | None = None
    # Whether the worker shows the end of the log. It does not if a user's own operator defers on our trigger.
    # This is no argument of the trigger, since a triggerer that is upgraded after the workers would fail.
    worker_shows_end: bool = False

    def opened_by(self, triggerer: str) -> "TriggerProgress":
        """Return the progress with which `triggerer` starts.

        A triggerer that gets the same try again empties its log file, so it must repeat the lines that were
        there.
        """
        if triggerer in self.first_shown_by:
            position = self.first_shown_by[triggerer]
            progress = replace(self.progress, position=position, last_news="")
            return replace(self, progress=progress, holder=triggerer)
        first_shown_by = {**self.first_shown_by, triggerer: self.progress.position}
        return replace(self, first_shown_by=first_shown_by, holder=triggerer)


FIRST_TRIGGER_PROGRESS = TriggerProgress(job="", worker_shows_end=True)


def load_trigger_progress(task_instance: Any, job: str) -> TriggerProgress:
    stored = XCom.get_one(key=XCOM_KEY, **ids_of(task_instance)) if task_instance else None
    last = from_json(TriggerProgress, stored) if stored else TriggerProgress(job)
    return last if last.job == job else TriggerProgress(job, worker_shows_end=last.worker_shows_end)


def save_trigger_progress(task_instance: Any, trigger_progress: TriggerProgress) -> bool:
    """Write the progress to XCom. Return False if that failed and should be tried again."""
    try:
        if task_instance:
            set_progress_xcom(XCOM_KEY, to_json(trigger_progress), **ids_of(task_instance))
    except XCOM_UNREACHABLE as error:
        log.debug("Could not save the position in the job's log: %s", error)
        return False
    return True
