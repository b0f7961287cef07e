"""The ways for an archive to reach its movers."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from airflow_provider.backends.cloud import payload
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import MEGABYTE

INLINE_LIMIT = 32 * MEGABYTE
# Just under 1 MB as base64. Kubernetes stores no object above 1.5 MB, and exec takes 2 MB of variables.
PART_BYTES = 111 * payload.VALUE_CHARACTERS // 4 * 3


@dataclass(frozen=True)
class Cargo:
    """Each part is the data of one mover: a piece of the archive, or the URL of it all."""

    parts: Sequence[bytes] = field(repr=False)
    sha256: str
    size: int
    is_url: bool = False


class Route(Protocol):
    @property
    def compression(self) -> int:
        """gzip's level."""

    def describe(self) -> str: ...

    def load(self, name: str, archive: Iterable[bytes], seconds: int) -> Cargo:
        """Keep the archive within the movers' reach for that long."""

    def clear(self, name: str) -> None:
        """Remove what `load` left, if anything."""


class Bucket(Protocol):
    @property
    def label(self) -> str: ...

    def put(self, key: str, chunks: Iterable[bytes]) -> None: ...

    def sign(self, key: str, seconds: int) -> str:
        """A URL by which anyone can read the object, so it must not be shown."""

    def remove(self, key: str) -> None:
        """One that is not there is no error."""


class InlineRoute:
    compression = 6

    def describe(self) -> str:
        return (
            "Code travels inline, in the variables of data movers, because the connection has neither "
            "mounted_at nor staging_url."
        )

    def load(self, name: str, archive: Iterable[bytes], seconds: int) -> Cargo:
        data = bytearray()
        for chunk in archive:
            data += chunk
            if len(data) > INLINE_LIMIT:
                raise InvalidJob(
                    f"code has more than {INLINE_LIMIT // MEGABYTE} MB to send after compression, which is "
                    "the limit for sending it inline. Set the connection's staging_url to an object store, "
                    "such as s3://conn_id@bucket/prefix, or its mounted_at to where the worker sees "
                    "root_dir. Or exclude large files."
                )
        parts = [bytes(data[start : start + PART_BYTES]) for start in range(0, len(data), PART_BYTES)]
        return Cargo(parts, hashlib.sha256(data).hexdigest(), len(data))

    def clear(self, name: str) -> None:
        """The data goes with its movers."""


@dataclass(frozen=True)
class StagedRoute:
    bucket: Bucket
    compression = 1

    def describe(self) -> str:
        return f"Code travels through {self.bucket.label}, because the connection has staging_url."

    def load(self, name: str, archive: Iterable[bytes], seconds: int) -> Cargo:
        digest, size = hashlib.sha256(), 0

        def measured() -> Iterator[bytes]:
            nonlocal size
            for chunk in archive:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        self.bucket.put(_key(name), measured())
        return Cargo([self.bucket.sign(_key(name), seconds).encode()], digest.hexdigest(), size, is_url=True)

    def clear(self, name: str) -> None:
        self.bucket.remove(_key(name))


def _key(name: str) -> str:
    return f"{name}.tar.gz"
