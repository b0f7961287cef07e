"""Send a snapshot to a store, each object once."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from airflow_provider.backends.shell.base import Shell, shell_path
from airflow_provider.backends.store import archives
from airflow_provider.backends.store.scripts import RECEIVE_CODE
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.packaging.entries import Entry
from airflow_provider.packaging.snapshot import Snapshot
from airflow_provider.packaging.wording import show_size

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0

# A parallel file system can take minutes to look up or rename 100,000 files, and says nothing meanwhile.
_TIMEOUT_SECONDS = 900
_NO_ROOM = re.compile(
    r"No space left|quota exceeded|Wrote only|File too large|File size limit", re.IGNORECASE
)


@dataclass(frozen=True)
class Shipment:
    """`bytes_sent` is the compressed upload, the snapshot's own description included."""

    files_sent: int
    bytes_sent: int


@dataclass(frozen=True)
class CodeStore:
    shell: Shell
    root_dir: str

    def has(self, digest: str) -> bool:
        """Whether the snapshot and all its objects are there."""
        return self._call("has_code", digest, (), "look for the code") == ["whole"]

    def ship(self, snapshot: Snapshot) -> Shipment:
        objects = {
            archives.object_name(entry): entry for entry in snapshot.entries if archives.has_object(entry)
        }
        names = archives.gzipped(f"{name}\n".encode() for name in objects)
        missing = set(self._call("missing_code", snapshot.digest, names, "look for the code"))
        if not missing:
            log.info("The code is already on %s.", self.shell.label)
            return Shipment(0, 0)
        upload = _Upload(snapshot, [entry for name, entry in objects.items() if name in missing])
        log.info(
            "Sending %d of %d files (%s) to %s.",
            len(upload.files),
            len(objects),
            upload.size,
            self.shell.label,
        )
        self._call("receive_code", snapshot.digest, upload.stream(), "store the code")
        return Shipment(len(upload.files), upload.bytes_sent)

    def _call(self, function: str, digest: str, payload: Iterable[bytes], doing: str) -> list[str]:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is not the digest of a snapshot.")
        script = f"{RECEIVE_CODE}\n{function} {shell_path(self.root_dir)} {digest}\n"
        reply = self.shell.run(script, payload, timeout=_TIMEOUT_SECONDS)
        if reply.exit_code == 0:
            return reply.stdout.decode().split()
        cause = reply.stderr.strip() or f"exit code {reply.exit_code}"
        raise GpuJobsError(
            f"Could not {doing} in {self.root_dir} on {self.shell.label}. {_advice(cause)}{cause}"
        )


def _advice(cause: str) -> str:
    if _NO_ROOM.search(cause):
        return "The disk or the quota is full: free some space, or change the connection's root_dir.\n"
    if re.search(r"Permission denied|Read-only file system|Not a directory", cause):
        return "Set the connection's root_dir to a directory that this user may write.\n"
    return ""


class _Upload:
    def __init__(self, snapshot: Snapshot, files: Sequence[Entry]) -> None:
        self._snapshot = snapshot
        self.files = files
        self.size = show_size(sum(entry.size for entry in files))
        self.bytes_sent = 0
        self._bytes_read = 0
        self._reported_at = time.monotonic()

    def stream(self) -> Iterator[bytes]:
        """An error cuts the stream short of gzip's checksum, so the other side publishes none of it."""
        for chunk in archives.gzipped(archives.archive(self._members())):
            self.bytes_sent += len(chunk)
            yield chunk

    def _members(self) -> Iterator[bytes]:
        for entry in self.files:
            yield from archives.object_member(entry, self._read_with_progress(entry))
        yield from archives.snapshot_members(self._snapshot.entries)

    def _read_with_progress(self, entry: Entry) -> Iterator[bytes]:
        for chunk in self._snapshot.read(entry):
            yield chunk
            self._bytes_read += len(chunk)
            if time.monotonic() - self._reported_at >= PROGRESS_SECONDS:
                self._reported_at = time.monotonic()
                log.info("Sent %s of %s.", show_size(self._bytes_read), self.size)
