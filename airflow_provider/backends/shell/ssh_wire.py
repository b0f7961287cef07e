"""The bytes' way to the first hop: a TCP connection, or a proxy command."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress

from airflow_provider.backends.shell.ssh_route import Hop
from airflow_provider.job.errors import GpuJobsError, InvalidJob, Outage

_CANNOT_EXECUTE = (126, 127)
_EXIT_GRACE = 0.5


class _EagerSocket(socket.socket):
    """Acknowledges at once. sshd holds a small reply back until then, which adds 40 ms to a login."""

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return super().recv(size, flags)


class Wire:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    def failure(self) -> GpuJobsError | None:
        """Why the wire itself broke, if it knows better than SSH does."""
        return None

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Unlike close, this wakes the threads that wait on it.
        self.socket.close()


class _ProxyWire(Wire):
    """paramiko's ProxyCommand neither notices that the command ended nor reads its complaints."""

    def __init__(self, command: str, hop: Hop) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._hop = hop
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the wire
        with theirs:
            self._process = subprocess.Popen(
                command,
                shell=True,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._stderr,
                start_new_session=True,
            )

    def failure(self) -> GpuJobsError | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_GRACE)
        if not self._process.returncode:
            return None
        self._stderr.seek(0)
        said = self._stderr.read()[-2000:].decode("utf-8", "replace").strip()
        if self._process.returncode in _CANNOT_EXECUTE:
            return InvalidJob(f"Cannot run the proxy_command for {self._hop}: {said}")
        return Outage(f"The proxy_command for {self._hop} exited with {self._process.returncode}. {said}")

    def close(self) -> None:
        super().close()
        if self._process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        self._stderr.close()


def open_wire(hop: Hop, timeout: float) -> Wire:
    try:
        if hop.proxy_command:
            return _ProxyWire(hop.proxy_command, hop)
        sock = socket.create_connection((hop.host, hop.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise Outage(f"Cannot reach {hop}: {error.strerror or error}.") from None
    except UnicodeError:
        raise InvalidJob(f"{hop.host!r} is not a valid host name. Correct the connection.") from None
    return Wire(_EagerSocket(fileno=sock.detach()) if hasattr(socket, "TCP_QUICKACK") else sock)
