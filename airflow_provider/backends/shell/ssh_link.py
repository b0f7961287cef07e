"""One bash on one SSH channel."""

import selectors
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import paramiko

from airflow_provider.backends.shell.base import Traffic
from airflow_provider.backends.shell.ssh_connection import Connection
from airflow_provider.backends.shell.ssh_transport import BROKEN
from airflow_provider.job.errors import Outage

_PACKET_SIZE = 1 << 15
_READ_SIZE = 1 << 20
# A channel cannot be waited on for output and for room to send at once, so each wait is kept short.
_TICK = 0.05
# After this, a silent connection is taken for dead. Nothing has run yet, so a new one can take over.
_START_LIMIT = 30


class SessionsFull(Exception):
    """The server would not open another channel, as sshd does past MaxSessions."""


class ConnectionLost(Exception):
    """The connection broke before any of the script was sent."""


class _Watchdog:
    """Closes a connection on which a paramiko call is stuck: several of them have no time-out."""

    def __init__(self, connection: Connection, interval: float) -> None:
        self._connection = connection
        self._interval = interval
        self._deadline: float | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="gpujobs-ssh-watchdog", daemon=True).start()

    @contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = None

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(self._interval):
            deadline = self._deadline
            if deadline is not None and time.monotonic() > deadline:
                self._connection.close()
                return


class SshLink:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self.set_timeout(timeout)
        self._watchdog = _Watchdog(connection, min(1, self._timeout / 4))
        self._channel: paramiko.Channel | None = None
        self._received = False

    def set_timeout(self, timeout: float) -> None:
        self._timeout = max(timeout, 10 * _TICK)

    def start(self, command: str, label: str) -> None:
        try:
            with self._watchdog.limit(min(self._timeout, _START_LIMIT)):
                self._channel = self._connection.open_session()
                self._channel.exec_command(command)
        except BROKEN as error:
            if not self._connection.alive or not isinstance(error, paramiko.SSHException):
                self._connection.close()
                raise ConnectionLost from None
            if self._channel is None:
                raise SessionsFull from None
            raise Outage(f"{label} accepted the login but would not run a command.") from None

    @property
    def running(self) -> bool:
        """Whether the remote command may still be there."""
        return self._channel is not None and not (self._channel.closed or self._channel.eof_received)

    def exchange(self, data: memoryview, wait: float) -> Traffic:
        channel = self._channel
        assert channel
        wait = 0 if self._received else min(wait, _TICK)
        try:
            with self._watchdog.limit(self._timeout):
                sent = _send(channel, data, wait) if data else 0
                if not data:
                    _await_output(channel, wait)
                # Asked before reading, so that output that arrives in between is not lost.
                closed = not self.running
                stdout = channel.recv(_READ_SIZE) if channel.recv_ready() else b""
                stderr = channel.recv_stderr(_READ_SIZE) if channel.recv_stderr_ready() else b""
        except BROKEN:
            return Traffic(0, b"", b"", closed=True)
        self._received = bool(stdout or stderr)
        return Traffic(sent, stdout, stderr, closed)

    def write(self, data: bytes) -> bool:
        assert self._channel
        self._channel.settimeout(None)
        unsent = memoryview(data)
        with suppress(*BROKEN):
            while unsent and self.running and (sent := self._channel.send(bytes(unsent[:_PACKET_SIZE]))):
                unsent = unsent[sent:]
        return not unsent

    def end_input(self) -> None:
        assert self._channel
        with suppress(*BROKEN), self._watchdog.limit(self._timeout):
            self._channel.shutdown_write()

    def close(self) -> None:
        if self._channel:
            with suppress(*BROKEN), self._watchdog.limit(min(self._timeout, _START_LIMIT)):
                self._channel.close()
        self._watchdog.stop()


def _send(channel: paramiko.Channel, data: memoryview, wait: float) -> int:
    channel.settimeout(wait)
    try:
        return channel.send(bytes(data[:_PACKET_SIZE]))
    except OSError:  # No room yet, or bash has gone and left its reply to be read.
        return 0


def _await_output(channel: paramiko.Channel, wait: float) -> None:
    with selectors.PollSelector() as selector:
        selector.register(channel.fileno(), selectors.EVENT_READ)
        selector.select(wait)
