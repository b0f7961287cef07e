"""A script that talks while it runs, such as a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from airflow_provider.backends.shell.base import Link, Shell
from airflow_provider.backends.shell.framing import LineFrame
from airflow_provider.job.errors import GpuJobsError, Outage

_NOTHING = memoryview(b"")
_WAIT = 1.0
# How long a script gets to wind up once its input has ended.
_FAREWELL_SECONDS = 5


class Line:
    """One thread may `write` while another one relays."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._frame = LineFrame()
        self._unread: list[tuple[bytes, bytes]] = []
        self._is_closed = False

    def open(self, script: str, label: str) -> None:
        self._link.write(self._frame.request(script))
        while not self._frame.is_open:
            if self._is_closed and (complaint := self._frame.complaint()):
                raise GpuJobsError(complaint)
            if self._is_closed:
                raise Outage(f"The shell on {label} ended before it had answered.")
            if any(said := self._read()):
                self._unread.append(said)

    def write(self, data: bytes) -> bool:
        return self._link.write(data)

    def end_input(self) -> None:
        self._link.end_input()

    def relay(self, show: Callable[[bytes, bytes], None]) -> int | None:
        """Pass on standard output and error until they end. Returns no exit code if the line was cut."""
        while self._unread or not self._is_closed:
            show(*(self._unread.pop(0) if self._unread else self._read()))
        return self._frame.exit_code

    def hang_up(self) -> None:
        self.end_input()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while not self._is_closed and time.monotonic() < deadline:
            self._read()

    def _read(self) -> tuple[bytes, bytes]:
        traffic = self._link.exchange(_NOTHING, _WAIT)
        self._is_closed = traffic.closed and not (traffic.stdout or traffic.stderr)
        return self._frame.feed(traffic.stdout, traffic.stderr)


@contextmanager
def open_line(shell: Shell, script: str) -> Iterator[Line]:
    """Waits, for however long, until the script calls `open_line`. It ends with `end_line CODE`."""
    with shell.link() as link:
        line = Line(link)
        try:
            line.open(script, shell.label)
            yield line
        finally:
            line.hang_up()
