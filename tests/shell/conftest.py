import contextlib
import subprocess

import pytest

from airflow_provider.backends.shell.ssh import SshShell
from airflow_provider.backends.shell.ssh_settings import SshSettings
from harness.sshd import Sshd


@pytest.fixture(autouse=True)
def ssh_dir(tmp_path, monkeypatch):
    """An empty ~/.ssh, so that the developer's own keys and config play no part."""
    directory = tmp_path / "home" / ".ssh"
    directory.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(directory.parent))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return directory


@pytest.fixture(scope="module")
def server():
    with Sshd() as sshd:
        yield sshd


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:
        yield lambda *config, **options: stack.enter_context(Sshd(config=config, **options))


@pytest.fixture
def server_without(start_server):
    """For the default keywords that an earlier line of sshd_config cannot override."""

    def start(keyword, *config):
        sshd = start_server()
        sshd.stop_sshd()
        path = sshd.sandbox.path / "sshd_config"
        kept = [line for line in path.read_text().splitlines() if not line.startswith(keyword)]
        path.write_text("\n".join([*config, *kept, ""]))
        sshd.start_sshd()
        return sshd

    return start


@pytest.fixture
def connect():
    """A shell from a server's connection fields, with the given ones changed."""
    with contextlib.ExitStack() as stack:

        def shell_for(sshd, prefix=(), **changes):
            fields = {
                "host": sshd.host,
                "port": sshd.port,
                "login": sshd.user,
                "password": None,
                "key_file": sshd.key_file,
                "host_key": sshd.host_key,
            } | changes
            basics = [fields.pop(name) for name in ("host", "port", "login", "password")]
            shell = SshShell(SshSettings.from_fields(*basics, fields), prefix)
            return stack.enter_context(contextlib.closing(shell))

        yield shell_for


@pytest.fixture
def keygen(tmp_path):
    def run(*arguments):
        subprocess.run(["ssh-keygen", "-q", *arguments], check=True, capture_output=True, cwd=tmp_path)

    return run


@pytest.fixture
def new_key(tmp_path, keygen):
    """The private key's path. With a `server`, that server lets the key in."""

    def make(name, *options, passphrase="", server=None):
        path = tmp_path / name
        keygen("-t", "ed25519", "-a", "1", "-N", passphrase, "-f", path, *options)
        if server:
            with (server.sandbox.path / "key.pub").open("a") as authorized:
                authorized.write(path.with_suffix(".pub").read_text())
        return path

    return make
