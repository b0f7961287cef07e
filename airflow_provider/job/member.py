"""One part of a group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_provider.job.spec import JobSpec


@dataclass(frozen=True)
class ReadyCheck:
    """A function of runner/ready.sh, its arguments, and how long it may take."""

    function: str
    words: tuple[str, ...]
    seconds: int


@dataclass(frozen=True)
class Member:
    """`spec` holds what it inherits, too."""

    name: str
    spec: JobSpec
    # The member on whose nodes it runs. That one has no host of its own.
    host: str | None = None
    service: bool = False
    ready: ReadyCheck | None = None
    after: tuple[str, ...] = ()
    # The part of its host's CPUs and memory that it takes, in percent.
    share: int | None = None
    # Where its files are in the group's code.
    code_dir: str = ""
