"""What a worker remembers between tasks. Deleting any of it costs only time."""

import gzip
import hashlib
import logging
import os
import stat
import tempfile
import zlib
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


def recall(section: str, key: str) -> bytes | None:
    """Return what `remember` was given, unless it is gone or damaged, which gzip notices."""
    try:
        return gzip.decompress(cache_path(section, key).read_bytes()) or None
    except (GpuJobsError, OSError, EOFError, zlib.error) as error:
        log.debug("No %s in the cache: %s", section, error)
        return None


def remember(section: str, key: str, data: bytes) -> None:
    try:
        path = cache_path(section, key)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, section)
            draft.write_bytes(gzip.compress(data, compresslevel=0))
            draft.replace(path)
    except (GpuJobsError, OSError) as error:
        log.warning("The next task will be slower, since the %s were not saved: %s", section, error)
