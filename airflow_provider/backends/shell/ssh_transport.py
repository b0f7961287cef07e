"""paramiko's transport, set up for one hop and taken through the handshake."""

import logging
import socket
import threading

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE, MSG_CHANNEL_EOF

from airflow_provider.backends.shell.ssh_host_keys import Trust
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.job.errors import InvalidJob, Outage, Refused

BROKEN = (paramiko.SSHException, EOFError, OSError)
"""What paramiko raises when a connection or a channel fails."""

_LOG_CHANNEL = "airflow_provider.paramiko"


class TurnedAway(Outage):
    """The server hung up before it had greeted, as sshd does past MaxStartups."""


class Transport(paramiko.Transport):
    farewell = ""
    """The reason that the server gave for disconnecting, if it gave one."""

    def __init__(self, sock: socket.socket | paramiko.Channel, settings: SshSettings, trust: Trust) -> None:
        super().__init__(sock, disabled_algorithms=dict(settings.disabled_algorithms))
        self._trust = trust
        self._settings = settings
        # paramiko logs each failure with a traceback, and then raises it as well.
        logging.getLogger(_LOG_CHANNEL).setLevel(logging.CRITICAL)
        self.set_log_channel(_LOG_CHANNEL)
        self.use_compression(settings.compress)
        self._choose_ciphers()
        self._leave_closing_to_channel_owners()

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self._trust.prefer(super().preferred_keys)

    def shake_hands(self, timeout: float) -> None:
        """Agree on keys, and check the host's before any credential is sent."""
        self.banner_timeout = self.handshake_timeout = min(self._settings.banner_timeout, timeout)
        self.auth_timeout = min(self._settings.auth_timeout, timeout)
        settled = threading.Event()
        self.start_client(settled)
        settled.wait(self.banner_timeout + self.handshake_timeout)
        if not (self.is_active() and self.initial_kex_done):
            raise self._handshake_failure(self.get_exception())
        self._trust.verify(self.get_remote_server_key())

    def abandon(self) -> None:
        """Stop sending. Unlike `close` this takes no lock, which a fork may have left held."""
        self.active = False

    def _handshake_failure(self, error: Exception | None) -> Exception:
        hop = self._trust.hop
        if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
            return Refused(
                f"Cannot agree on algorithms with {hop}: {error}. Check the connection's ciphers and "
                "disabled_algorithms, or go through OpenSSH with command_prefix."
            )
        if self.is_active() or (error and isinstance(error.__context__, TimeoutError)):
            return Outage(f"{hop} took the connection but did not answer in {self.banner_timeout:g} seconds.")
        if not self.remote_version:
            return TurnedAway(f"{hop} closed the connection before the SSH greeting.")
        cause = self.farewell or str(error or "") or "the connection closed"
        return Outage(f"The SSH handshake with {hop} failed: {cause}.")

    def _choose_ciphers(self) -> None:
        options = self.get_security_options()
        usable = [name for name in self._settings.ciphers if name in options.ciphers]
        if self._settings.ciphers and not usable:
            raise InvalidJob(f"ciphers must name at least one of {', '.join(options.ciphers)}.")
        # GCM needs no separate MAC, which makes it the fastest of paramiko's ciphers.
        options.ciphers = usable or sorted(options.ciphers, key=lambda name: "gcm" not in name)

    def _leave_closing_to_channel_owners(self) -> None:
        """Take the server's close of a channel as the end of its output, and no more.

        paramiko would answer it from its own thread. That deadlocks during a key exchange, and can overtake
        data that a caller is sending, which sshd then finds no channel for and hangs up on every call.
        """
        handlers = dict(vars(paramiko.Transport)["_channel_handler_table"])
        self._channel_handler_table = handlers | {MSG_CHANNEL_CLOSE: handlers[MSG_CHANNEL_EOF]}

    def _parse_disconnect(self, message: paramiko.Message) -> None:
        # paramiko only logs this, and it is all that tells too many failed logins from a lost connection.
        message.get_int()
        self.farewell = message.get_string().decode("utf-8", "replace")
