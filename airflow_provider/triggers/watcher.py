"""What all triggers of a triggerer share: a watcher for each connection, and threads to call Airflow."""

import asyncio
import contextvars
import gc
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from airflow.triggers.base import BaseTrigger

from airflow_provider.compat.runtime import is_in_triggerer
from airflow_provider.lifecycle.polling import BatchPoller, PollResult, Request
from airflow_provider.services.connections import connect

T = TypeVar("T")
SETTLE_SECONDS = 5.0
WRITES_PER_SECOND = 1.0
MAX_WRITES_AT_ONCE = 20
# After waking this many triggers, the watcher lets the event loop do its other work.
_WOKEN_AT_ONCE = 20


@dataclass(frozen=True)
class _Request:
    poll_request: Request
    poll_interval: float


class ConnectionWatcher:
    """Collects the poll requests of all triggers on one connection, and answers them in one round."""

    def __init__(self, conn_id: str | None) -> None:
        self._poller = BatchPoller(partial(connect, conn_id))
        # Each connection has its own thread, so that a dead cluster delays no other.
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix=f"gpujobs-{conn_id}")
        self._requests: dict[asyncio.Future[PollResult], _Request] = {}
        self._arrival = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._last_round = -float("inf")

    async def poll(self, poll_request: Request, poll_interval: float) -> PollResult:
        """Wait for the next round, and return its answer.

        A crash in it is raised in every trigger that waits.
        """
        answer: asyncio.Future[PollResult] = asyncio.get_running_loop().create_future()
        self._requests[answer] = _Request(poll_request, poll_interval)
        self._arrival.set()
        if self._task is None or self._task.done():
            # In the caller's context, whatever the watcher logs would land in that one task's log.
            self._task = asyncio.create_task(self._serve(), context=contextvars.Context())
            self._task.add_done_callback(self._raise_in_waiters)
        try:
            return await answer
        finally:
            self._requests.pop(answer, None)

    async def _serve(self) -> None:
        """Run rounds for as long as any trigger waits."""
        while self._requests:
            interval = min(request.poll_interval for request in self._requests.values())
            due_in = self._last_round + self._poller.delay(interval) - time.monotonic()
            if due_in > 0:
                await self._sleep(due_in)
            else:
                await self._poll_round()

    async def _sleep(self, seconds: float) -> None:
        """Sleep, but wake soon after a new request, which may want a shorter interval.

        New triggers often start together, so the watcher waits a moment for more.
        """
        self._arrival.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrival.wait()
                await asyncio.sleep(0.25)

    async def _poll_round(self) -> None:
        requests = dict(self._requests)
        parts = self._poller.poll_in_parts({request.poll_request for request in requests.values()})
        self._last_round = time.monotonic()
        while poll_results := await asyncio.get_running_loop().run_in_executor(
            self._thread, next, parts, None
        ):
            await self._deliver(poll_results, requests)

    async def _deliver(
        self,
        poll_results: Mapping[Request, PollResult],
        requests: Mapping[asyncio.Future[PollResult], _Request],
    ) -> None:
        for count, (answer, request) in enumerate(requests.items(), 1):
            if request.poll_request in poll_results and not answer.done():
                del self._requests[answer]
                answer.set_result(poll_results[request.poll_request])
            if count % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _raise_in_waiters(self, serving: asyncio.Task[None]) -> None:
        if not serving.cancelled() and (error := serving.exception()):
            for answer in self._requests:
                if not answer.done():
                    answer.set_exception(error)


_watchers: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str | None, ConnectionWatcher]] = (
    WeakKeyDictionary()
)


def watcher_for(conn_id: str | None) -> ConnectionWatcher:
    """Return the one watcher of this connection."""
    watchers = _watchers.setdefault(asyncio.get_running_loop(), {})
    if conn_id not in watchers:
        watchers[conn_id] = ConnectionWatcher(conn_id)
    return watchers[conn_id]


def settle_seconds(trigger: BaseTrigger) -> float:
    """Return how long a trigger must wait before it fires, so that the worker that deferred has exited.

    The executor reports that worker's exit under the same key as the task's next run. If the task is queued
    again by then, the scheduler reads the report as "killed externally", and fails the task. Under
    `dag.test()` there is no executor.
    """
    return SETTLE_SECONDS if is_in_triggerer(trigger) else 0.0


class SerialExecutor:
    """Runs blocking calls to Airflow one at a time, in order, on a thread of its own.

    Airflow answers one call at a time, and its own messages queue behind ours. We must not use the event
    loop's default threads: Airflow logs through them before it calls a trigger's `on_kill`, and drops that
    call if the line takes a second.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="gpujobs-airflow")
        # How many calls are running or waiting to run.
        self.backlog = 0
        # When a running job last put off its first page because Airflow was busy, by the monotonic clock.
        self.last_postponed_at = -float("inf")

    async def run(self, call: Callable[..., T], *arguments: object) -> T:
        self.backlog += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, copy_context().run, lambda: call(*arguments)
            )
        finally:
            self.backlog -= 1


@dataclass(frozen=True)
class SerialExecutors:
    """The threads of one connection, one for each kind of call."""

    # Many triggers may start at once, and must not delay the updates of jobs that are already watched.
    startup: SerialExecutor
    xcom: SerialExecutor
    # A log call blocks for as long as the triggerer is behind with writing earlier lines.
    log: SerialExecutor


@cache
def executors_of(conn_id: str | None) -> SerialExecutors:
    """Return the threads of a connection. Many triggers on one connection then cannot delay another's."""
    return SerialExecutors(SerialExecutor(), SerialExecutor(), SerialExecutor())


class WriteRateLimiter:
    """Limits routine writes to Airflow's database, so that they do not grow with the number of jobs.

    Writers are served in the order in which they first asked. Times are in seconds.
    """

    def __init__(self) -> None:
        self._last = -float("inf")
        self._allowed_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()

    def take(self, writer: object, now: float) -> bool:
        """Whether `writer` may write now.

        If not, it keeps its place in the queue, and should ask again later.
        """
        if writer not in self._allowed_at:
            saved_up = (MAX_WRITES_AT_ONCE - 1) / WRITES_PER_SECOND
            self._allowed_at[writer] = self._last = max(self._last + 1 / WRITES_PER_SECOND, now - saved_up)
        if self._allowed_at[writer] > now:
            return False
        del self._allowed_at[writer]
        return True


@cache
def freeze_loaded_objects() -> None:
    """Hide the objects that exist now from the garbage collector. Later ones are collected as usual.

    A round over many jobs makes enough objects to start full collections. Each would walk all that Airflow
    has imported, and stop every trigger for about 0.2 s. Airflow's executor and DAG processor do the same.
    """
    gc.freeze()
