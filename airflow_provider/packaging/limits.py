"""Stop a data set or a checkpoint that is about to travel as code, before it is read."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_size
from airflow_provider.packaging.wording import show_size

DEFAULT_MAX_SIZE = 2 * 1024**3
DEFAULT_MAX_FILES = 100_000


class Listed(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Limits:
    field: str
    size: int
    files: int

    @classmethod
    def of(cls, field: str, max_size: int | str | None) -> Self:
        size = DEFAULT_MAX_SIZE if max_size is None else parse_size(f"{field}.max_size", max_size)
        return cls(field, size, max(DEFAULT_MAX_FILES, DEFAULT_MAX_FILES * size // DEFAULT_MAX_SIZE))

    def check(self, files: Sequence[Listed]) -> None:
        if len(files) > self.files:
            crowded = Counter(file.path.partition("/")[0] for file in files).most_common(3)
            raise InvalidJob(
                f"{self.field} holds more than {self.files:,} files, most of them in "
                f"{', '.join(f'{name!r} ({count:,})' for name, count in crowded)}. Leave some out, or "
                f"raise max_size: each {show_size(DEFAULT_MAX_SIZE)} allows {DEFAULT_MAX_FILES:,} files."
            )
        total = sum(file.size for file in files)
        if total > self.size:
            largest = heapq.nlargest(5, files, key=lambda file: file.size)
            raise InvalidJob(
                f"{self.field} is {show_size(total)}, past the limit of {show_size(self.size)}. The largest "
                f"files are {', '.join(f'{file.path!r} ({show_size(file.size)})' for file in largest)}. "
                "Leave them out, or raise max_size."
            )
