"""One stint of a job task on a worker: drive the lifecycle, and see to the job if the task ends early."""

import logging
import threading
from dataclasses import replace

from airflow.sdk.exceptions import (
    AirflowRuntimeError,
)

from airflow_provider.hooks.task_states import task_state
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.result import JobResult
from airflow_provider.job.status import Cancellation
from airflow_provider.lifecycle.lifecycle import Lifecycle, abandon, cancel_or_warn
from airflow_provider.lifecycle.order import Order
from airflow_provider.lifecycle.steps import Done, Ending
from airflow_provider.operators.host import AirflowHost
from airflow_provider.operators.waiting import Waiting

log = logging.getLogger(__name__)

MAX_WATCH_ERRORS = 5
# Airflow sends SIGKILL five seconds after SIGTERM.
_KILL_WAIT_SECONDS = 2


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

    def fail(self, error: GpuJobsError) -> None:
        """A retry adopts a job that is still there. If none will come, the job must not outlive the task."""
        if error.permanent or self._host.is_last_try:
            abandon(self._host, "its task failed")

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
            cancel_or_warn(self._host, known, Cancellation.for_task_in(state).reason)
