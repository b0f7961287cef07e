"""One file, link or empty directory of a snapshot."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

CHUNK_SIZE = 1024**2


class Kind(StrEnum):
    """The values go into every digest, so they never change."""

    FILE = "file"
    EXECUTABLE = "executable"
    SYMLINK = "symlink"
    DIRECTORY = "directory"


@dataclass(frozen=True, slots=True)
class Entry:
    """`path` and a symlink's `target` are decoded as by `os.fsdecode`, so any bytes survive."""

    path: str
    kind: Kind
    size: int = 0
    sha256: str = ""
    target: str = ""
    chunks: Callable[[], Iterable[bytes]] = field(default=tuple, compare=False, repr=False)

    @property
    def is_file(self) -> bool:
        return self.kind is Kind.FILE or self.kind is Kind.EXECUTABLE


def measure(chunks: Iterable[bytes]) -> tuple[int, str]:
    """Return the size and the sha256."""
    size, digest = 0, hashlib.sha256()
    for chunk in chunks:
        size += len(chunk)
        digest.update(chunk)
    return size, digest.hexdigest()


def join(directory: str, path: str) -> str:
    return f"{directory}/{path}" if directory and path else directory or path


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def directories_above(paths: Iterable[str]) -> set[str]:
    nearest = {path.rpartition("/")[0] for path in paths} - {""}
    return nearest | {parent for directory in nearest for parent in parents(directory)}
