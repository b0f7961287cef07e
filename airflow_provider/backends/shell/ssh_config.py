"""What ~/.ssh/config says of a host: paramiko's reader, mended where it differs from OpenSSH's."""

import glob
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paramiko

from airflow_provider.backends.shell.ssh_settings import Address

_MAX_DEPTH = 8
_COMMAND_KEYWORDS = ("proxycommand", "match")
_EVERY_HOST = "Host *"
_CERTIFICATE = "certificatefile"

Options = Mapping[str, Any]


class _Config(paramiko.SSHConfig):
    TOKENS_BY_CONFIG_KEY = {  # noqa: RUF012 - paramiko's own table
        **paramiko.SSHConfig.TOKENS_BY_CONFIG_KEY,
        # Left to `expand`, as paramiko knows only some of the tokens.
        "identityfile": [],
        "proxycommand": [],
    }

    def _does_match(
        self, criteria: list[Options], host: str, canonical: bool, final: bool, options: Options
    ) -> bool:
        """paramiko takes `tagged` for true, and feeds our standard input to the command of `exec`."""
        base: Any = super()

        def holds(criterion: Options) -> bool:
            if criterion["type"] == "tagged":
                is_met = base._pattern_matches(criterion["param"], options.get("tag", ""))
            elif criterion["type"] == "exec":
                is_met = _succeeds(base._tokenize(options, host, "match-exec", criterion["param"]))
            else:
                return bool(base._does_match([criterion], host, canonical, final, options))
            return bool(is_met != criterion["negate"])

        return bool(criteria) and all(map(holds, criteria))


def look_up(path: Path, address: Address) -> dict[str, Any]:
    """By keyword in lower case, in the order in which they took effect. `certificatefile` is a list."""
    # The first value of an option wins, so these also feed `%r`, `%p` and `Match user`.
    lines = [f"{name} {value}" for name, value in (("User", address.user), ("Port", address.port)) if value]
    _read_into(lines, path, address.host, depth=0)
    options = _evaluate(lines, address.host)
    return options | {_CERTIFICATE: [value for key, value in options.items() if key.startswith(_CERTIFICATE)]}


def expand(text: str, tokens: Mapping[str, str]) -> str:
    return re.sub("%(.)", lambda token: {**tokens, "%": "%"}.get(token[1], token[0]), text)


def path_of(text: str, tokens: Mapping[str, str]) -> Path:
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(os.path.expandvars(expand(text, tokens))))  # noqa: PTH111


def paths_of(text: str, tokens: Mapping[str, str]) -> tuple[Path, ...]:
    # paramiko drops the outer quotes, so only the disk can tell one name with a space from two names.
    names = [text] if _readable(path_of(text, tokens)) else text.replace('"', "").split()
    return tuple(path_of(name, tokens) for name in names)


def _evaluate(lines: list[str], host: str) -> dict[str, Any]:
    return dict(_Config.from_text("\n".join(lines)).lookup(host))


def _read_into(lines: list[str], path: Path, host: str, depth: int) -> None:
    """Without what paramiko cannot read: `Include`, and comments at the end of a line."""
    if depth > _MAX_DEPTH:
        raise ValueError("its Include lines form a loop")
    block = _EVERY_HOST
    for line in map(str.strip, path.read_text(errors="replace").splitlines() if _readable(path) else ()):
        keyword = re.split(r"[\s=]", line.lower())[0]
        text = line if keyword in _COMMAND_KEYWORDS else re.sub(r"\s#.*", "", line).strip()
        value = text[len(keyword) :].lstrip(" \t=")
        if keyword in ("host", "match"):
            block = text
        if keyword != "include":
            # CertificateFile adds up, and paramiko keeps only the first value of a keyword.
            lines.append(f"{keyword}{len(lines)} {value}" if keyword == _CERTIFICATE else text)
        elif block == _EVERY_HOST or "applies" in _evaluate([*lines, "Applies yes"], host):
            for included in _included(value):
                _read_into(lines, included, host, depth + 1)
                lines.append(block)


def _included(patterns: str) -> list[Path]:
    directory = Path("~/.ssh").expanduser()
    return [
        directory / name
        for pattern in paths_of(patterns, {})
        # Path.glob cannot take an absolute pattern.
        for name in sorted(glob.glob(str(pattern), root_dir=directory))  # noqa: PTH207
    ]


def _succeeds(command: str) -> bool:
    return subprocess.call(command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) == 0


def _readable(path: Path) -> bool:
    # A worker's HOME may be another user's, and is_file raises there.
    return os.access(path, os.R_OK) and path.is_file()
