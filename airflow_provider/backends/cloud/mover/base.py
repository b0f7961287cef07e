"""What a cloud's backend needs from a data mover."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from airflow_provider.backends.base import Upload
from airflow_provider.job.identity import JobRef, Owner
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.status import JobStatus
from airflow_provider.packaging.snapshot import Snapshot


class Mover(Protocol):
    def describe(self) -> str:
        """One sentence on the route that code takes."""

    def has(self, digest: str) -> bool:
        """As far as is known without a workload."""

    def expect(self, digest: str) -> None:
        """A run had this snapshot, though another's ledger may be the only one to say so."""

    def forget(self, digest: str) -> None:
        """A job found this snapshot purged or damaged."""

    def ship(
        self, snapshot: Snapshot, spec: JobSpec, owner: Owner, name: str, announce: Callable[[Upload], None]
    ) -> Upload | None:
        """`spec` is prepared, and `name` is from `names.upload_name`. It becomes the name of `Upload.job`.

        Once started, it is announced again with a job id, by which it is found while a list lags.
        """

    def poll(self, uploads: Collection[JobRef]) -> Mapping[JobRef, JobStatus | None]:
        """PENDING while any of an upload's movers is live, so that `pending_timeout` is its time-out."""

    def finish(self, upload: Upload) -> bool:
        """Remove its movers. True if the snapshot is whole, False to ship again. Raises for a failure."""

    def cancel(self, upload: JobRef) -> None: ...

    def live_uploads(self) -> Mapping[JobRef, Owner]:
        """Of every deployment."""
