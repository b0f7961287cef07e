"""The checks of `gpujobs doctor`. Each backend says which apply to it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Check:
    name: str
    # A GpuJobsError from it is a failure, which `fix` mends.
    look: Callable[[], Finding]
    fix: str = ""
    needs: tuple[str, ...] = ()


def passed(message: str) -> Finding:
    return Finding(Verdict.OK, message)
