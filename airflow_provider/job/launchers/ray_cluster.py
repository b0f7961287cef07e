"""A Ray cluster that lives as long as its driver."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers.base import Launcher
from airflow_provider.job.launchers.fields import label, seconds_of, words_of

_START_SECONDS = 600
_OURS = ("--head", "--address", "--port", "--block")


@dataclass(frozen=True, kw_only=True)
class RayCluster(Launcher):
    """Start Ray on every node, and run `command` once, on the first, as the driver."""

    start_timeout: timedelta | str | None = None
    args: Sequence[str] = ()
    head_args: Sequence[str] = ()
    worker_args: Sequence[str] = ()

    template_fields: ClassVar[tuple[str, ...]] = ("start_timeout", "args", "head_args", "worker_args")

    @property
    def start_seconds(self) -> int:
        return math.ceil(seconds_of(self, "start_timeout") or _START_SECONDS)

    def start_words(self, name: str) -> list[str]:
        words = words_of(self, name)
        if taken := next((word for word in words if word.partition("=")[0] in _OURS), None):
            raise InvalidJob(f"{label(self, name)} has {taken!r}, which RayCluster sets itself. Remove it.")
        return words

    def words(self) -> list[str]:
        seconds_of(self, "start_timeout")
        for name in ("args", "head_args", "worker_args"):
            self.start_words(name)
        return []

    def processes_per_node(self, gpus_per_node: int | None) -> int:
        return gpus_per_node or 1
