"""Launchers start a node's processes. Each turns into the words that stand before the command."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePosixPath
from typing import ClassVar, Literal

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import (
    is_blank,
    parse_bool,
    parse_count,
    parse_mapping,
    parse_port,
    parse_text,
)
from airflow_provider.job.variables import job_var

_ENDS_IN_PORT = re.compile(r":([0-9]+|<[^<>]+>)$")  # A number, or a job_var().
# torchrun counts the node's devices itself.
_DEVICE_KINDS = ("auto", "cpu", "gpu", "xpu")

Place = Literal["slurm", "local", "cloud"]


class Launcher(ABC):
    """A frozen dataclass. Airflow renders its `template_fields` into a copy."""

    template_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def words(self) -> list[str]:
        """What stands before the command. Raises InvalidJob for a bad field."""

    @abstractmethod
    def processes_per_node(self, gpus_per_node: int | None) -> int:
        """The job's NPROC_PER_NODE."""

    @abstractmethod
    def check_command(self, command: str | Sequence[str]) -> None:
        """Raise InvalidJob for a command that this launcher cannot start."""

    def check_place(self, place: Place) -> None:  # noqa: B027 - most launchers work anywhere
        """Raise InvalidJob, with the reason, if it cannot work there."""


@dataclass(frozen=True)
class Torchrun(Launcher):
    """Run `command`, a script and its arguments, under `torchrun` on every node."""

    nproc_per_node: int | str | None = None
    _: KW_ONLY
    module: bool | str = False
    no_python: bool | str = False
    max_restarts: int | str = 0
    rdzv_backend: str = "static"
    rdzv_endpoint: str | None = None
    rdzv_port: int | str | None = None
    rdzv_id: str | None = None
    rdzv_conf: Mapping[str, object] | None = None
    args: Sequence[str] = ()

    template_fields: ClassVar[tuple[str, ...]] = (
        "nproc_per_node",
        "module",
        "no_python",
        "max_restarts",
        "rdzv_backend",
        "rdzv_endpoint",
        "rdzv_port",
        "rdzv_id",
        "rdzv_conf",
        "args",
    )

    def processes_per_node(self, gpus_per_node: int | None) -> int:
        if is_blank(self.nproc_per_node) or self._device_kind:
            return gpus_per_node or 1
        return parse_count("Torchrun(nproc_per_node=)", self.nproc_per_node)

    def check_command(self, command: str | Sequence[str]) -> None:
        first = command.split()[0] if isinstance(command, str) else command[0]
        is_program = re.fullmatch(r"torchrun|python[0-9.]*|bash|sh", PurePosixPath(first).name)
        if first.startswith("-") or (is_program and not self._is_on("no_python")):
            raise InvalidJob(
                f"With Torchrun, command is the script and its arguments, and it starts with {first!r}. "
                "Drop that, or use Torchrun(module=True), Torchrun(no_python=True) or Torchrun(args=[...])."
            )

    def words(self) -> list[str]:
        restarts = 0 if is_blank(self.max_restarts) else self.max_restarts
        return [
            "torchrun",
            f"--nnodes={job_var('NNODES')}",
            f"--nproc-per-node={self._device_kind or job_var('NPROC_PER_NODE')}",
            f"--node-rank={job_var('NODE_RANK')}",
            f"--max-restarts={parse_count('Torchrun(max_restarts=)', restarts, minimum=0)}",
            f"--rdzv-backend={self._text('rdzv_backend') or 'static'}",
            f"--rdzv-endpoint={self._endpoint()}",
            f"--rdzv-id={self._text('rdzv_id') or job_var('MASTER_PORT')}",
            *self._rendezvous_settings(),
            *self._mode(),
            *self._extra_words(),
            # Without this, torchrun takes a script's --log or --n for an ambiguous option of its own.
            "--",
        ]

    @property
    def _device_kind(self) -> str | None:
        word = str(self.nproc_per_node).strip().lower()
        return word if word in _DEVICE_KINDS else None

    def _text(self, name: str) -> str:
        value = getattr(self, name)
        return "" if is_blank(value) else parse_text(f"Torchrun({name}=)", value).strip()

    def _is_on(self, name: str) -> bool:
        return parse_bool(f"Torchrun({name}=)", self._text(name) or False)

    def _mode(self) -> list[str]:
        flags = [f"--{name.replace('_', '-')}" for name in ("module", "no_python") if self._is_on(name)]
        if len(flags) > 1:
            raise InvalidJob("Torchrun cannot have both module=True and no_python=True. Keep one.")
        return flags

    def _endpoint(self) -> str:
        endpoint = self._text("rdzv_endpoint")
        if not _ENDS_IN_PORT.search(endpoint):
            return f"{endpoint or job_var('MASTER_ADDR')}:{self._port()}"
        if self._text("rdzv_port"):
            raise InvalidJob("Torchrun(rdzv_endpoint=) has a port, and rdzv_port is set too. Keep one.")
        return endpoint

    def _port(self) -> str:
        if is_blank(self.rdzv_port):
            return job_var("MASTER_PORT")
        return str(parse_port("Torchrun(rdzv_port=)", self.rdzv_port))

    def _rendezvous_settings(self) -> list[str]:
        field = "Torchrun(rdzv_conf=)"
        settings = {} if is_blank(self.rdzv_conf) else parse_mapping(field, self.rdzv_conf)
        pairs = [
            f"{name}={parse_text(field, value)}" for name, value in settings.items() if not is_blank(value)
        ]
        if broken := next((pair for pair in pairs if "," in pair), None):
            raise InvalidJob(f"{field} has {broken!r}, and torchrun splits at each comma. Remove it.")
        return [f"--rdzv-conf={','.join(pairs)}"] if pairs else []

    def _extra_words(self) -> list[str]:
        if is_blank(self.args):
            return []
        if not isinstance(self.args, list | tuple):
            raise InvalidJob("Torchrun(args=) must be a list of words, such as ['--tee', '3'].")
        return [parse_text("Torchrun(args=)", word) for word in self.args]
