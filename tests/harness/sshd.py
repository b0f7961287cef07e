"""A private OpenSSH server, with or without Slurm behind it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import psutil

from harness.accounts import DEFAULT_USER, ensure_account
from harness.machine import LOOPBACK, SYSTEM_PATH, free_port, require, run
from harness.sandbox import Sandbox, Service, end

CONFIG = """\
ListenAddress {host}:{port}
HostKey {directory}/host_key
AuthorizedKeysFile {directory}/key.pub
AllowUsers {user}
PasswordAuthentication yes
KbdInteractiveAuthentication no
UsePAM no
# The key's directory is under /tmp, which everyone can write.
StrictModes no
PidFile none
MaxStartups 100
Subsystem sftp internal-sftp
SetEnv {env}
"""


class Sshd(Service):
    """`config` lines override the defaults. Each `shell` gets a user of its own, unless one is named.

    A user's home outlives the server and is shared: name a user before writing start-up files there.
    """

    host = LOOPBACK

    def __init__(self, *, shell="bash", user=None, env=None, config=()):
        require("An SSH server", "sshd", "ssh-keygen", shell)
        shell = Path(shell).name
        user = user or (DEFAULT_USER if shell == "bash" else f"{DEFAULT_USER}-{shell}")
        account = ensure_account(user, shutil.which(shell, path=f"/bin:{SYSTEM_PATH}"))
        self.user, self.password, self.home = account.name, account.password, account.home
        self.env = {"PATH": SYSTEM_PATH, **(env or {})}
        self.port = free_port()
        self.sandbox = Sandbox("sshd")
        self.key_file = self.sandbox.path / "key"
        self._config = list(config)

    @property
    def host_key(self):
        """`ssh-ed25519 AAAA...`, as the connection's extra takes it."""
        return (self.sandbox.path / "host_key.pub").read_text().strip()

    def new_root_dir(self):
        path = Path(tempfile.mkdtemp(prefix="root-", dir=self.sandbox.path))
        path.chmod(0o755)
        shutil.chown(path, self.user, self.user)
        return path

    def connection(self, **extras):
        """Airflow's connection JSON, with a fresh `root_dir`. An extra of None is left out."""
        defaults = {"key_file": self.key_file, "host_key": self.host_key, "root_dir": self.new_root_dir()}
        extra = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in (defaults | extras).items()
            if value is not None
        }
        return {
            "conn_type": "slurm",
            "host": self.host,
            "port": self.port,
            "login": self.user,
            "extra": extra,
        }

    @property
    def ssh_command(self):
        """The argv of OpenSSH's client, logging in with the key."""
        options = [
            "BatchMode=yes",
            "IdentitiesOnly=yes",
            f"UserKnownHostsFile={self.sandbox.path}/known_hosts",
        ]
        flags = ["-F", "none", "-i", str(self.key_file), "-p", str(self.port)]
        return ["ssh", *flags, *(f"-o{option}" for option in options), f"{self.user}@{self.host}"]

    def logins(self):
        # A verbose log also tells of each key that would do.
        return self._count_in_log("Accepted ") - self._count_in_log("Accepted key ")

    def start_sshd(self):
        starts = self._count_in_log("Server listening")
        program = shutil.which("sshd", path=SYSTEM_PATH)
        self.sandbox.spawn("sshd", program, "-D", "-e", "-f", self.sandbox.path / "sshd_config")
        self.sandbox.wait_ready("sshd", lambda: self._count_in_log("Server listening") > starts)

    def stop_sshd(self):
        """Refuse new connections and drop the open ones."""
        self.sandbox.stop("sshd")
        self.drop_sessions()

    def drop_sessions(self):
        """Cut open connections. Their commands run on, as after a network fault."""
        listener, sessions = self.sandbox.process("sshd"), []
        for process in self.sandbox.descendants("sshd"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process != listener and process.name().startswith("sshd"):
                    sessions.append(process)
        end(sessions)

    def _start(self):
        Path("/run/sshd").mkdir(exist_ok=True)
        for name in ("host_key", "key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", self.sandbox.path / name)
        self.sandbox.write("known_hosts", f"[{self.host}]:{self.port} {self.host_key}\n")
        env = " ".join(f'"{name}={value}"' for name, value in self.env.items())
        defaults = CONFIG.format(
            host=self.host, port=self.port, directory=self.sandbox.path, user=self.user, env=env
        )
        # sshd takes the first value that it reads.
        self.sandbox.write("sshd_config", "\n".join([*self._config, defaults]))
        self.start_sshd()

    def _count_in_log(self, start):
        log = self.sandbox.log_file("sshd")
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        return sum(line.startswith(start) for line in lines)
