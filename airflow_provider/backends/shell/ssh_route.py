"""The hosts on the way to a login node, from the settings and ~/.ssh/config. The settings win."""

import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import paramiko

from airflow_provider.backends.shell.process import local_user
from airflow_provider.backends.shell.ssh_config import Options, expand, look_up, path_of, paths_of
from airflow_provider.backends.shell.ssh_settings import Address, SshSettings, parse_jumps
from airflow_provider.job.errors import InvalidJob

_MAX_JUMPS = 8
_PROXIES = ("proxyjump", "proxycommand")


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


def find_route(settings: SshSettings) -> list[Hop]:
    """Jump hosts, nearest first, and then the target. Only the first hop can have a proxy command."""
    path = Path("~/.ssh/config").expanduser()
    target = Address(settings.host, settings.port, settings.user)
    try:
        options = look_up(path, target)
        if settings.proxy_jump or settings.proxy_command:
            options |= {"proxyjump": settings.proxy_jump, "proxycommand": settings.proxy_command}
        else:
            options = _with_first_proxy(options)
        return _route_to(target, options, path, settings.user, depth=0)
    except InvalidJob:
        raise
    except (OSError, ValueError, KeyError, paramiko.SSHException) as error:
        raise InvalidJob(f"Cannot use {path}: {error}. Correct or remove it.") from None


def _route_to(address: Address, options: Options, config: Path, login: str | None, depth: int) -> list[Hop]:
    if depth > _MAX_JUMPS:
        raise ValueError("its ProxyJump settings form a loop")
    hop = _hop(address, options, login)
    jumps = parse_jumps(options.get("proxyjump") or "none")
    if not jumps:
        tokens = {"h": hop.host, "p": str(hop.port), "r": hop.user, "n": address.host}
        return [replace(hop, proxy_command=expand(options.get("proxycommand") or "", tokens) or None)]
    first, *further = jumps
    route = _route_to(first, _with_first_proxy(look_up(config, first)), config, login, depth + 1)
    return [*route, *(_hop(jump, look_up(config, jump), login) for jump in further), hop]


def _with_first_proxy(options: Options) -> dict[str, Any]:
    """ProxyJump and ProxyCommand compete, and the first to be set wins. `ProxyJump none` stays out of it."""
    losers = [key for key, value in options.items() if key in _PROXIES and str(value) != "none"][1:]
    return {key: value for key, value in options.items() if key not in losers}


def _hop(named: Address, options: Options, login: str | None) -> Hop:
    address = Address(options["hostname"], int(options.get("port", 22)))
    host, port = address.host, address.port or 22
    user, alias = options.get("user") or login or local_user(), options.get("hostkeyalias")
    tokens = {"h": host, "p": str(port), "r": user, "n": named.host, "k": alias or named.host}
    tokens |= _local_tokens()
    return Hop(
        host=host,
        port=port,
        user=user,
        known_as=(alias or (host if port == 22 else f"[{host}]:{port}")).lower(),
        known_hosts_files=paths_of(options.get("userknownhostsfile", "~/.ssh/known_hosts"), tokens)
        + paths_of(options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"), {}),
        identity_files=tuple(path_of(name, tokens) for name in options.get("identityfile", ())),
        certificate_files=tuple(path_of(name, tokens) for name in options["certificatefile"]),
        identities_only=options.get("identitiesonly", "no").lower() in ("yes", "true"),
    )


def _local_tokens() -> dict[str, str]:
    name = socket.gethostname()
    short_name = name.partition(".")[0]
    return {"d": str(Path.home()), "i": str(os.getuid()), "u": local_user(), "l": name, "L": short_name}
