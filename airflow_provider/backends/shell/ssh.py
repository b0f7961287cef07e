"""A shell on another machine, over a pooled SSH connection."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from airflow_provider.backends.shell.base import DEFAULT_TIMEOUT, Link, Shell
from airflow_provider.backends.shell.ssh_connection import attempts
from airflow_provider.backends.shell.ssh_link import ConnectionLost, SessionsFull, SshLink
from airflow_provider.backends.shell.ssh_pool import pool_for
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.backends.shell.ssh_spare import Spare, Started
from airflow_provider.job.errors import GpuJobsError, InvalidJob, Outage


class SshShell(Shell):
    """Runs each script in a new `[*prefix, "bash"]` on the host. The first call logs in."""

    def __init__(self, settings: SshSettings, prefix: Sequence[str] = ()) -> None:
        self._settings = settings
        self._command = " ".join(_quote_for_any_shell(word) for word in (*prefix, "bash"))
        self.label = f"{settings.user}@{settings.host}" if settings.user else settings.host
        self._spares: deque[Spare] = deque()

    def expect_call(self) -> None:
        last = next(reversed(self._spares.copy()), None)
        self._spares.append(Spare(partial(self._start_once, timeout=DEFAULT_TIMEOUT), after=last))

    def close(self) -> None:
        """Close the pooled connection, once the calls that are using it have ended."""
        while self._spares:
            with suppress(GpuJobsError), ExitStack() as unused:
                self._take_spare(unused)
        pool_for(self._settings).retire()

    @contextmanager
    def _open(self, timeout: float) -> Iterator[Link]:
        with ExitStack() as call:
            connection, link = self._take_spare(call) or self._start(call, timeout)
            link.set_timeout(timeout)
            try:
                yield link
            except BaseException:
                if link.running:
                    # The connection may be dead, or else the command keeps one of its few sessions.
                    pool_for(self._settings).retire(connection)
                raise

    def _take_spare(self, call: ExitStack) -> Started | None:
        while True:
            try:
                spare = self._spares.popleft()
            except IndexError:
                return None
            if started := spare.take(call):
                return started

    def _start(self, call: ExitStack, timeout: float) -> Started:
        """All retries happen here, before bash has been sent anything to run."""
        try:
            return self._start_when_free(call, timeout)
        except ConnectionLost:
            pass  # An idle connection can die unnoticed, so a fresh one gets a chance.
        try:
            return self._start_when_free(call, timeout)
        except ConnectionLost:
            raise Outage(f"The connection to {self.label} was lost right after logging in.") from None

    def _start_when_free(self, call: ExitStack, timeout: float) -> Started:
        for _ in attempts(timeout, first_pause=0.005, longest_pause=0.25):
            with suppress(SessionsFull):
                return self._start_once(call, timeout)
        raise Outage(f"{self.label} had no session free for {timeout:g} seconds. See its MaxSessions.")

    def _start_once(self, call: ExitStack, timeout: float) -> Started:
        with ExitStack() as attempt:
            connection = attempt.enter_context(pool_for(self._settings).lease(timeout))
            link = attempt.enter_context(closing(SshLink(connection, timeout)))
            link.start(self._command, self.label)
            call.push(attempt.pop_all())
            return connection, link


def _quote_for_any_shell(word: str) -> str:
    """Within single quotes tcsh still expands `!` and fish still reads `\\`, so those go outside."""
    if not word.isprintable():
        raise InvalidJob("command_prefix holds a line break or a control character. Remove it.")
    if re.fullmatch(r"[\w./:@+-]+", word, re.ASCII):
        return word
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word) + "'"
