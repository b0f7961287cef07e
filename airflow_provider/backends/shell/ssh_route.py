"""The hosts on the way to a login node, from the settings and ~/.ssh/config. The settings win."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import paramiko

from airflow_provider.backends.shell.process import local_user
from airflow_provider.backends.shell.ssh_settings import Address, SshSettings, parse_jumps
from airflow_provider.job.errors import InvalidJob

_MAX_DEPTH = 8
_PATH_TOKENS = ["%d", "%h", "%l", "%u", "%r"]
_COMMAND_KEYWORDS = ("proxycommand", "match")


@dataclass(frozen=True)
class Hop:
    """One host to log in to."""

    host: str
    port: int
    user: str
    known_as: str
    known_hosts_files: tuple[Path, ...]
    identity_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    proxy_command: str | None = None

    def __str__(self) -> str:
        return f"{self.user}@{self.host}" + ("" if self.port == 22 else f":{self.port}")


class _Config(paramiko.SSHConfig):
    TOKENS_BY_CONFIG_KEY = {  # noqa: RUF012 - paramiko's own table
        **paramiko.SSHConfig.TOKENS_BY_CONFIG_KEY,
        "certificatefile": _PATH_TOKENS,
        "userknownhostsfile": _PATH_TOKENS,
        "proxycommand": [],  # Left to _expand, as paramiko knows neither %n nor %%.
    }


def find_route(settings: SshSettings) -> list[Hop]:
    """Jump hosts, nearest first, and then the target. Only the first hop can have a proxy command."""
    path = Path("~/.ssh/config").expanduser()
    target = Address(settings.host, settings.port, settings.user)
    try:
        config = "\n".join(_config_lines(path, depth=0))
        options = _lookup(config, target)
        if settings.proxy_jump or settings.proxy_command:
            options |= {"proxyjump": settings.proxy_jump, "proxycommand": settings.proxy_command}
        return _route_to(target, options, config, settings.user, depth=0)
    except InvalidJob:
        raise
    except (OSError, ValueError, KeyError, paramiko.SSHException) as error:
        raise InvalidJob(f"Cannot use {path}: {error}. Correct or remove it.") from None


def _route_to(
    address: Address, options: Mapping[str, Any], config: str, login: str | None, depth: int
) -> list[Hop]:
    if depth > _MAX_DEPTH:
        raise ValueError("its ProxyJump settings form a loop")
    hop = _hop(options, login)
    jumps = parse_jumps(options.get("proxyjump") or "none")
    if not jumps:
        return [replace(hop, proxy_command=_expand(options.get("proxycommand"), hop, address.host))]
    first, *further = jumps
    route = _route_to(first, _lookup(config, first), config, login, depth + 1)
    return [*route, *(_hop(_lookup(config, jump), login) for jump in further), hop]


def _lookup(config: str, address: Address) -> dict[str, Any]:
    # The first value of an option wins, so these also feed `%r`, `%p` and `Match user`.
    user = f"User {address.user}\n" if address.user else ""
    port = f"Port {address.port}\n" if address.port else ""
    return dict(_Config.from_text(user + port + config).lookup(address.host))


def _hop(options: Mapping[str, Any], login: str | None) -> Hop:
    address = Address(options["hostname"], int(options.get("port", 22)))
    host, port = address.host, address.port or 22
    return Hop(
        host=host,
        port=port,
        user=options.get("user") or login or local_user(),
        known_as=(options.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}")).lower(),
        known_hosts_files=_paths(options.get("userknownhostsfile", "~/.ssh/known_hosts"))
        + _paths(options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")),
        identity_files=tuple(map(Path, options.get("identityfile", ()))),
        certificate_files=_paths(options.get("certificatefile", "")),
        identities_only=options.get("identitiesonly", "no").lower() == "yes",
    )


def _paths(value: str) -> tuple[Path, ...]:
    # paramiko drops the outer quotes, so only the disk can tell one name with a space from two names.
    names = [value] if _readable(Path(value).expanduser()) else value.replace('"', "").split()
    return tuple(Path(name).expanduser() for name in names)


def _readable(path: Path) -> bool:
    # A worker's HOME may be another user's, and is_file raises there.
    return os.access(path, os.R_OK) and path.is_file()


def _expand(command: str | None, hop: Hop, alias: str) -> str | None:
    tokens = {"%h": hop.host, "%p": str(hop.port), "%r": hop.user, "%n": alias, "%%": "%"}
    return command and re.sub("%[hprn%]", lambda token: tokens[token[0]], command)


def _config_lines(path: Path, depth: int) -> Iterator[str]:
    """A config without what paramiko cannot read: `Include`, and comments at the end of a line."""
    if depth > _MAX_DEPTH:
        raise ValueError("its Include lines form a loop")
    block = "Host *"
    for line in path.read_text(errors="replace").splitlines() if _readable(path) else ():
        keyword = re.split(r"[\s=]", line.strip().lower())[0]
        text = line.strip() if keyword in _COMMAND_KEYWORDS else re.sub(r"\s#.*", "", line).strip()
        if keyword in ("host", "match"):
            block = text
        if keyword != "include":
            yield text
            continue
        for included in _included(text[len(keyword) :].lstrip(" \t=")):
            yield from _config_lines(included, depth + 1)
            yield block


def _included(patterns: str) -> Iterator[Path]:
    directory = Path("~/.ssh").expanduser()
    for pattern in _paths(patterns):
        # Path.glob cannot take an absolute pattern.
        for name in sorted(glob.glob(str(pattern), root_dir=directory)):  # noqa: PTH207
            yield directory / name
