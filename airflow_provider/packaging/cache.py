"""What a worker remembers between tasks. Deleting any of it costs only time."""

import gzip
import hashlib
import json
import logging
import os
import stat
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from airflow_provider.job.errors import GpuJobsError

log = logging.getLogger(__name__)


def cache_path(section: str, key: str) -> Path:
    """Return a path for `key`, in a directory that exists and that only this user can write."""
    for directory in _candidates():
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(directory):
                (directory / section).mkdir(mode=0o700, exist_ok=True)
                return directory / section / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        except OSError as error:
            log.debug("No cache in %s: %s", directory, error)
    raise GpuJobsError(
        "The worker has no place for its git cache. Set XDG_CACHE_HOME to a writable directory."
    )


def _candidates() -> list[Path]:
    # Containers often run with a read-only home, or none.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    candidates = [Path(home, "gpujobs"), Path(tempfile.gettempdir(), f"gpujobs-cache-{os.geteuid()}")]
    return [directory for directory in candidates if directory.is_absolute()]


def _is_private(directory: Path) -> bool:
    status = directory.stat()
    owned = status.st_uid == directory.lstat().st_uid == os.geteuid()
    return owned and not status.st_mode & stat.S_IWOTH and os.access(directory, os.W_OK)


def load_hashes(key: str) -> dict[str, str]:
    """Return git blob id to sha256. Both name contents, so a pair cannot go stale; gzip notices damage."""
    try:
        return dict(json.loads(gzip.decompress(cache_path("hashes", key).read_bytes())))
    except (GpuJobsError, OSError, EOFError, ValueError, zlib.error) as error:
        log.debug("Hashing every file: %s", error)
        return {}


def save_hashes(key: str, hashes: Mapping[str, str]) -> None:
    try:
        path = cache_path("hashes", key)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "hashes")
            draft.write_bytes(gzip.compress(json.dumps(hashes).encode(), compresslevel=0))
            draft.replace(path)
    except (GpuJobsError, OSError) as error:
        log.warning("The next task will hash the code again, since the hashes were not saved: %s", error)
