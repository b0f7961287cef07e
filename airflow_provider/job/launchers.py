"""Launchers start a node's processes. Each turns into the words that stand before the command."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import is_blank, parse_bool, parse_count, parse_mapping, parse_text
from airflow_provider.job.variables import job_var


class Launcher(ABC):
    """A frozen dataclass. Airflow renders its `template_fields` into a copy."""

    template_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def words(self) -> list[str]:
        """What stands before the command. Raises InvalidJob for a bad field."""

    @abstractmethod
    def processes_per_node(self, gpus_per_node: int | None) -> int:
        """The job's NPROC_PER_NODE."""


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
        if is_blank(self.nproc_per_node):
            return gpus_per_node or 1
        return parse_count("Torchrun(nproc_per_node=)", self.nproc_per_node)

    def words(self) -> list[str]:
        if isinstance(self.args, str):
            raise InvalidJob("Torchrun(args=) must be a list of words, such as ['--tee', '3'].")
        return [
            "torchrun",
            f"--nnodes={job_var('NNODES')}",
            f"--nproc-per-node={job_var('NPROC_PER_NODE')}",
            f"--node-rank={job_var('NODE_RANK')}",
            f"--max-restarts={parse_count('Torchrun(max_restarts=)', self.max_restarts, minimum=0)}",
            *self._rendezvous(),
            *(["--module"] if parse_bool("Torchrun(module=)", self.module) else []),
            *(["--no-python"] if parse_bool("Torchrun(no_python=)", self.no_python) else []),
            *(parse_text("Torchrun(args=)", word) for word in self.args),
        ]

    def _rendezvous(self) -> list[str]:
        port = job_var("MASTER_PORT")
        if not is_blank(self.rdzv_port):
            port = str(parse_count("Torchrun(rdzv_port=)", self.rdzv_port))
        endpoint = self.rdzv_endpoint or f"{job_var('MASTER_ADDR')}:{port}"
        settings = parse_mapping("Torchrun(rdzv_conf=)", self.rdzv_conf or {})
        pairs = ",".join(f"{name}={value}" for name, value in settings.items())
        return [
            f"--rdzv-backend={self.rdzv_backend}",
            f"--rdzv-endpoint={endpoint}",
            f"--rdzv-id={self.rdzv_id or job_var('MASTER_PORT')}",
            *([f"--rdzv-conf={pairs}"] if pairs else []),
        ]
