"""A bash that is started ahead of its call, while the caller is busy with something else."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from airflow_provider.backends.shell.ssh_connection import Connection
from airflow_provider.backends.shell.ssh_link import ConnectionLost, SessionsFull, SshLink
from airflow_provider.job.errors import GpuJobsError

# It holds one of the connection's few sessions, and a connection that idles may die unnoticed.
SHELF_SECONDS = 10.0

Started = tuple[Connection, SshLink]


class Spare:
    def __init__(self, start: Callable[[ExitStack], Started], after: "Spare | None") -> None:
        self._cleanup = ExitStack()
        self._started: Started | None = None
        self._failure: GpuJobsError | None = None
        self._is_settled = threading.Event()
        self._is_taken = threading.Event()
        self._claim = threading.Lock()
        threading.Thread(
            target=self._keep, args=(start, after), name="gpujobs-ssh-spare", daemon=True
        ).start()

    def take(self, call: ExitStack) -> Started | None:
        """Nothing if it is of no use. A failed login is raised, so that no password is tried twice."""
        self._is_settled.wait()
        if not self._claim.acquire(blocking=False):
            return None
        self._is_taken.set()
        with self._cleanup:
            if self._failure:
                raise self._failure
            if not (self._started and self._started[0].alive and self._started[1].running):
                return None
            call.push(self._cleanup.pop_all())
            return self._started

    def _keep(self, start: Callable[[ExitStack], Started], after: "Spare | None") -> None:
        try:
            if after is None or after._has_started():
                self._started = start(self._cleanup)
        except (ConnectionLost, SessionsFull):
            pass  # The call starts a bash of its own, and has the patience for these.
        except GpuJobsError as error:
            self._failure = error
        finally:
            self._is_settled.set()
        # A refusal does not go stale: forgetting it would have the call try the same password again.
        if self._failure and self._failure.permanent:
            return
        if not self._is_taken.wait(SHELF_SECONDS) and self._claim.acquire(blocking=False):
            self._cleanup.close()

    def _has_started(self) -> bool:
        self._is_settled.wait()
        return self._started is not None
