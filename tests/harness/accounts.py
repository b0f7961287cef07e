"""The ordinary users that log in and run jobs."""

import pwd
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from harness.machine import cache_entry, run

DEFAULT_USER = "gpujobs-test"


@dataclass(frozen=True)
class Account:
    name: str
    home: Path
    password: str = field(repr=False)


def ensure_account(name=DEFAULT_USER, shell="/bin/bash"):
    """Create the user if missing. The password is drawn once, since concurrent runs share the user."""
    with cache_entry("accounts") as directory:
        directory.mkdir(exist_ok=True)
        home, password_file = directory / name, directory / f"{name}.password"
        if not _exists(name):
            run("useradd", "--user-group", "--no-create-home", "--home-dir", home, "--shell", shell, name)
            password_file.unlink(missing_ok=True)
        if (actual := pwd.getpwnam(name).pw_shell) != shell:
            raise ValueError(f"{name} logs in with {actual}: choose another user name for {shell}")
        run("install", "-d", "-o", name, "-g", name, home)
        if not password_file.exists():
            _draw_password(name, password_file)
        return Account(name, home, password_file.read_text())


def _exists(name):
    return any(entry.pw_name == name for entry in pwd.getpwall())


def _draw_password(name, password_file):
    password = secrets.token_urlsafe(24)
    run("chpasswd", input=f"{name}:{password}\n")
    password_file.touch(mode=0o600)
    password_file.write_text(password)
