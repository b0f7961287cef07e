"""One stint of a job task on a worker: drive the lifecycle, and speak Airflow's exceptions."""

import logging
import pkgutil
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRuntimeError,
    AirflowTaskTimeout,
    TaskDeferred,
)
from airflow.triggers.base import BaseTrigger

from airflow_provider.hooks.registry import connect
from airflow_provider.hooks.task_states import task_state
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.result import JobResult
from airflow_provider.job.stored import from_json
from airflow_provider.lifecycle.follower import follow_here
from airflow_provider.lifecycle.lifecycle import Lifecycle, abandon, cancel_or_warn
from airflow_provider.lifecycle.lookout import Lookout
from airflow_provider.lifecycle.order import Order
from airflow_provider.lifecycle.steps import Done, Ending, Pause, Watch
from airflow_provider.operators.host import AirflowHost
from airflow_provider.triggers.job import JobTrigger
from airflow_provider.triggers.pause import PauseTrigger

log = logging.getLogger(__name__)

MAX_WATCH_ERRORS = 5
# Airflow sends SIGKILL five seconds after SIGTERM.
_KILL_WAIT_SECONDS = 2


@dataclass(frozen=True)
class Waiting:
    """How a task waits. With no trigger, it waits on its worker."""

    trigger_path: str | None
    timeout: timedelta | None = None

    def wait(self, step: Watch | Pause, started_at: float) -> Ending | None:
        time_left = self.timeout and self.timeout - timedelta(seconds=time.time() - started_at)
        if time_left is not None and time_left <= timedelta(0):
            raise AirflowTaskTimeout(f"The task has passed its time-out of {self.timeout}.")
        if self.trigger_path:
            trigger = _trigger(self.trigger_path, step)
            raise TaskDeferred(trigger=trigger, method_name="execute_complete", timeout=time_left)
        if isinstance(step, Pause):
            time.sleep(step.seconds)
            return None
        return follow_here(step, Lookout(partial(connect, step.conn_id)), partial(log.info, "%s"))


class Stint:
    def __init__(self, host: AirflowHost) -> None:
        self._host = host

    def run(self, order: Order, waiting: Waiting, ending: Ending | None) -> JobResult:
        lifecycle = Lifecycle(order, self._host)
        while not isinstance(step := lifecycle.advance(ending), Done):
            ending = waiting.wait(step, self._host.started_at)
        return step.result

    def count_watch_error(self) -> None:
        state = self._host.load_state()
        if state is None or state.watch_errors >= MAX_WATCH_ERRORS:
            raise GpuJobsError("The job's trigger keeps failing. The triggerer's log says why.")
        self._host.save_state(replace(state, watch_errors=state.watch_errors + 1))

    def time_out(self) -> None:
        abandon(self._host, "its task passed its execution_timeout")

    def fail(self, error: GpuJobsError) -> BaseException:
        """A retry adopts a job that is still there. If none will come, the job must not outlive the task."""
        if error.permanent or self._host.is_last_try:
            abandon(self._host, "its task failed")
        return for_airflow(error)

    def kill(self) -> None:
        """A signal handler calls this, and may have interrupted the holder of a lock. Hence the thread."""
        thread = threading.Thread(target=self._cancel_unless_restarting, name="gpujobs-kill")
        thread.start()
        thread.join(_KILL_WAIT_SECONDS)

    def _cancel_unless_restarting(self) -> None:
        """A worker that shuts down gets the same signal as a task that was cleared or marked."""
        try:
            state = task_state(*self._host.task_ids)
        except AirflowRuntimeError as error:
            log.warning("The job is left running, as the task's state is unknown: %s", error)
            return
        known = self._host.known_state
        if known and not known.ended and state not in ("running", "up_for_retry", "deferred"):
            was_cleared = state in (None, "restarting")
            cancel_or_warn(
                self._host, known, f"its task was {'cleared' if was_cleared else f'marked {state}'}"
            )


def _trigger(path: str, step: Watch | Pause) -> BaseTrigger:
    if isinstance(step, Pause):
        return PauseTrigger(time.time() + step.seconds)
    trigger_class: type[JobTrigger] = pkgutil.resolve_name(path)
    return trigger_class.for_watch(step)


def read_ending(event: Mapping[str, Any] | None) -> Ending | None:
    """A pause ends with an empty event."""
    return from_json(Ending, event) if event else None


def for_airflow(error: GpuJobsError) -> BaseException:
    if not error.permanent:
        return error
    failure = AirflowFailException(str(error))
    failure.__cause__ = error
    return failure
