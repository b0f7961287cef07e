"""Nsight Systems around another launcher, or around the bare command."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers.base import Launcher, Place, parse_launcher
from airflow_provider.job.launchers.fields import label, path_of, text_of, words_of
from airflow_provider.job.values import is_blank, parse_count
from airflow_provider.job.variables import job_var

_DEFAULT_NAME = f"profile_{job_var('JOB_ATTEMPT')}_{job_var('JOB_RANK')}"


@dataclass(frozen=True)
class Nsight(Launcher):
    """Run each task under `nsys profile`."""

    launcher: Launcher | None = None
    _: KW_ONLY
    traces: Sequence[str] | str = ("cuda", "nvtx")
    output_dir: str | None = None
    output_name: str | None = None
    gpu_metrics_nodes: Sequence[int | str] | int | str | None = None
    args: Sequence[str] = ()

    template_fields: ClassVar[tuple[str, ...]] = (
        "launcher",
        "traces",
        "output_dir",
        "output_name",
        "gpu_metrics_nodes",
        "args",
    )

    def words(self) -> list[str]:
        """Those of the launcher inside. `nsys` gets its own in the job, which knows the node."""
        if isinstance(self.launcher, Nsight):
            raise InvalidJob(f"{label(self, 'launcher')} cannot be another Nsight. Keep one.")
        _ = self.options, self.folder, self.file_name, self.metrics_ranks
        if self.launcher is None:
            return []
        return parse_launcher(label(self, "launcher"), self.launcher).words()

    def processes_per_node(self, gpus_per_node: int | None) -> int | None:
        return self.launcher.processes_per_node(gpus_per_node) if self.launcher else None

    def check_command(self, command: str | Sequence[str]) -> None:
        if self.launcher:
            self.launcher.check_command(command)

    def check_place(self, place: Place) -> None:
        if self.launcher:
            self.launcher.check_place(place)

    @property
    def options(self) -> list[str]:
        """nsys refuses an option that is given twice, so one in `args` replaces ours."""
        own = words_of(self, "args")
        given = {word.partition("=")[0] for word in own}
        if given & {"-o", "--output"}:
            raise InvalidJob(f"{label(self, 'args')} cannot set the output. Use output_dir and output_name.")
        return [
            *([] if given & {"-t", "--trace"} else [f"--trace={self._traces()}"]),
            *([] if given & {"-f", "--force-overwrite"} else ["--force-overwrite=true"]),
            *own,
        ]

    @property
    def folder(self) -> str:
        return path_of(self, "output_dir", "JOB_RUN_DIR") or f"{job_var('JOB_RUN_DIR')}/nsys"

    @property
    def file_name(self) -> str:
        name = text_of(self, "output_name") or _DEFAULT_NAME
        if "/" in name:
            raise InvalidJob(f"{label(self, 'output_name')} cannot hold a slash. Put folders in output_dir.")
        return name

    @property
    def metrics_ranks(self) -> list[int] | None:
        """The nodes whose GPU metrics are sampled. None stands for all."""
        nodes = _items(self.gpu_metrics_nodes)
        if nodes == ["all"]:
            return None
        field = f"{label(self, 'gpu_metrics_nodes')} is 'all' or a list of node ranks, and each"
        return [parse_count(field, node, minimum=0) for node in nodes]

    def _traces(self) -> str:
        traces = _items(self.traces) or _items(Nsight.traces)
        if not all(re.fullmatch(r"[\w-]+", trace) for trace in traces):
            raise InvalidJob(
                f"{label(self, 'traces')} must be names such as ['cuda', 'nvtx'], not {self.traces!r}."
            )
        return ",".join(traces)


def _items(value: object) -> list[str]:
    """A list, or text with commas as a form gives it."""
    if is_blank(value):
        return []
    return [
        str(item).strip() for item in (value if isinstance(value, list | tuple) else str(value).split(","))
    ]
