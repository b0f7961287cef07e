"""One connection for each set of settings in a process, shared by its threads."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider.backends.shell.ssh_connection import Connection
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.job.errors import GpuJobsError


class Pool:
    """The current connection to one host, and retired ones that calls are still using."""

    def __init__(self, settings: SshSettings) -> None:
        self._settings = settings
        self._logging_in = threading.Lock()
        self._counting = threading.Lock()
        self._current: Connection | None = None
        self._users: Counter[Connection] = Counter()
        self._failure: GpuJobsError | None = None

    @contextmanager
    def lease(self, timeout: float) -> Iterator[Connection]:
        connection = self._acquire(timeout)
        try:
            yield connection
        finally:
            with self._counting:
                self._users[connection] -= 1
            self._close_unused()

    def retire(self, connection: Connection | None = None) -> None:
        """Give out `connection` (by default the current one) no more, and close it after its last call."""
        with self._counting:
            if connection in (None, self._current):
                self._current = None
        self._close_unused()

    def abandon(self) -> None:
        for connection in self._users:
            connection.abandon()

    def _acquire(self, timeout: float) -> Connection:
        earlier_failure = self._failure
        with self._logging_in:
            # Threads that queued behind a failed login share its fate, or each would repeat a bad password.
            if self._failure and self._failure is not earlier_failure:
                raise type(self._failure)(*self._failure.args)
            with self._counting:
                if self._current and self._current.alive:
                    self._users[self._current] += 1
                    return self._current
            self.retire()
            return self._log_in(timeout)

    def _log_in(self, timeout: float) -> Connection:
        connection = Connection(self._settings)
        try:
            connection.open(timeout)
        except GpuJobsError as error:
            self._failure = error
            raise
        with self._counting:
            self._current = connection
            self._users[connection] = 1
        return connection

    def _close_unused(self) -> None:
        with self._counting:
            unused = [each for each, users in self._users.items() if not users and each is not self._current]
            for connection in unused:
                del self._users[connection]
        for connection in unused:
            connection.close()


_pools: dict[SshSettings, Pool] = {}


def pool_for(settings: SshSettings) -> Pool:
    return _pools.setdefault(settings, Pool(settings))


def _start_afresh() -> None:
    for pool in _pools.values():
        pool.abandon()
    _pools.clear()


os.register_at_fork(after_in_child=_start_afresh)
