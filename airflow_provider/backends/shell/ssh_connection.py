"""One logged-in connection, through any jump hosts."""

import random
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import paramiko
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

from airflow_provider.backends.shell.ssh_host_keys import Trust
from airflow_provider.backends.shell.ssh_keys import Keyring
from airflow_provider.backends.shell.ssh_login import Login
from airflow_provider.backends.shell.ssh_route import Hop, find_route
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.backends.shell.ssh_transport import BROKEN, Transport, TurnedAway
from airflow_provider.backends.shell.ssh_wire import Wire, open_wire
from airflow_provider.job.errors import Outage, Refused


def attempts(seconds: float, *, first_pause: float, longest_pause: float) -> Iterator[None]:
    """Yield at once, and then after growing, jittered pauses until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    pause = first_pause
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, pause * random.uniform(0.5, 1.5)))
        pause = min(2 * pause, longest_pause)
        yield


class Connection:
    def __init__(self, settings: SshSettings) -> None:
        self._settings = settings
        self._wire: Wire | None = None
        self._transports: list[Transport] = []

    def open(self, timeout: float) -> None:
        """Log in to every hop. No single wait is longer than `timeout`."""
        route = find_route(self._settings)
        try:
            with closing(Keyring(self._settings)) as keyring:
                for hop in route:
                    self._enter(hop, route, keyring, timeout)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return bool(self._transports) and all(transport.is_active() for transport in self._transports)

    def open_session(self) -> paramiko.Channel:
        return self._transports[-1].open_session()

    def close(self) -> None:
        # From the outside in, so that nothing can block on sending a goodbye.
        if self._wire:
            self._wire.close()
        for transport in self._transports:
            transport.close()

    def abandon(self) -> None:
        """Let go in a forked child, where a single byte sent would corrupt the parent's connection."""
        for transport in self._transports:
            transport.abandon()
        if self._wire:
            self._wire.socket.close()

    def _enter(self, hop: Hop, route: Sequence[Hop], keyring: Keyring, timeout: float) -> None:
        transport = self._greet(hop, Trust.of(hop, route, self._settings), timeout)
        self._transports.append(transport)
        # The password belongs to one account, so a jump host gets it only under the same name.
        password = self._settings.password if hop.user == route[-1].user else None
        Login(transport, hop, keyring, password).perform()
        transport.set_keepalive(self._settings.keepalive_interval)

    def _greet(self, hop: Hop, trust: Trust, timeout: float) -> Transport:
        patience = min(self._settings.conn_timeout, timeout)
        for _ in attempts(patience, first_pause=0.1, longest_pause=1):
            sock = self._reach(hop, patience)
            try:
                return self._shake_hands(sock, trust, timeout)
            except TurnedAway as error:
                turned_away = error
                if self._wire and not self._transports:
                    failure = self._wire.failure()
                    self._wire.close()
                    if failure:
                        raise failure from None
        raise Outage(f"{turned_away} It did so for {patience:g} seconds, and may be past its MaxStartups.")

    def _shake_hands(self, sock: socket.socket | paramiko.Channel, trust: Trust, timeout: float) -> Transport:
        transport = Transport(sock, self._settings, trust)
        try:
            transport.shake_hands(timeout)
        except BaseException:
            transport.close()
            raise
        return transport

    def _reach(self, hop: Hop, timeout: float) -> socket.socket | paramiko.Channel:
        if not self._transports:
            self._wire = open_wire(hop, timeout)
            return self._wire.socket
        try:
            return self._transports[-1].open_channel(
                "direct-tcpip", (hop.host, hop.port), ("127.0.0.1", 0), timeout=timeout
            )
        except BROKEN as error:
            if getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
                raise Refused(
                    f"The jump host does not allow forwarding to {hop}. Ask its administrators to, or make "
                    "it the connection's host and set command_prefix to `ssh HOST`."
                ) from None
            cause = getattr(error, "text", None) or str(error) or "the connection closed"
            raise Outage(f"The jump host cannot reach {hop}: {cause}") from None
