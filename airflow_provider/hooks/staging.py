"""The object store behind a connection's staging_url."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from airflow.sdk import ObjectStoragePath

from airflow_provider.hooks.connections import find_connection
from airflow_provider.job.errors import GpuJobsError, InvalidJob
from airflow_provider.job.values import MEGABYTE

# s3fs would hold 50 MB, several times over.
_BLOCK_BYTES = 8 * MEGABYTE
_LONGEST_SIGNATURE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class StagingBucket:
    label: str

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        with self._reaching(key, "write to") as path, path.open("wb", block_size=_BLOCK_BYTES) as file:
            for chunk in chunks:
                file.write(chunk)

    def sign(self, key: str, seconds: int) -> str:
        with self._reaching(key, "sign a URL for") as path, suppress(NotImplementedError):
            return str(path.sign(expiration=min(seconds, _LONGEST_SIGNATURE_SECONDS)))
        raise InvalidJob(
            f"The connection's staging_url {self.label} cannot give presigned URLs. Use a store that can, "
            "such as S3, or set mounted_at for a directory."
        )

    def remove(self, key: str) -> None:
        with self._reaching(key, "delete from") as path, suppress(FileNotFoundError):
            path.fs.rm_file(path.path)

    @contextmanager
    def _reaching(self, key: str, doing: str) -> Iterator[ObjectStoragePath]:
        path = self._path(key)
        try:
            yield path
        except _store_errors() as error:
            raise GpuJobsError(
                f"Could not {doing} the connection's staging_url {self.label}: {error}. Check the bucket, "
                "and that its connection may write, read and delete there."
            ) from error

    def _path(self, key: str) -> ObjectStoragePath:
        # For a connection that it cannot find, the amazon provider would use the worker's own identity.
        if conn_id := urlsplit(self.label).username:
            find_connection(conn_id)
        try:
            path = ObjectStoragePath(f"{self.label.rstrip('/')}/{key}")
            _ = path.fs
        except (ImportError, ValueError) as error:
            raise InvalidJob(
                f"The connection's staging_url {self.label} cannot be opened: {error}. Install its "
                "provider, such as apache-airflow-providers-amazon[s3fs] for s3://."
            ) from error
        return path


def _store_errors() -> tuple[type[Exception], ...]:
    """fsspec's file systems raise OSError, but s3fs lets botocore's own errors through."""
    boto = sys.modules.get("botocore.exceptions")
    return (OSError, boto.BotoCoreError, boto.ClientError) if boto else (OSError,)
