"""Where fetched files go: a directory on the worker, or an object store."""

from pathlib import Path

from airflow.sdk import ObjectStoragePath

from airflow_provider.job.errors import GpuJobsError, InvalidJob


def fetch_target(location: str) -> Path | ObjectStoragePath:
    if "://" not in location:
        if not (path := Path(location).expanduser()).is_absolute():
            raise InvalidJob(
                f"fetch_to must be a full path, or a URL such as s3://conn@bucket/dir: {location}"
            )
        return path
    try:
        target = ObjectStoragePath(location)
        target.fs  # noqa: B018 - this is what finds a missing provider
    except (ValueError, ImportError) as error:
        raise InvalidJob(f"fetch_to needs the Airflow provider for its kind of store: {error}") from None
    return target


def save_file(location: str, name: str, data: bytes) -> str:
    path = fetch_target(location) / name
    try:
        if isinstance(path, Path) or path.protocol in ("file", "local"):
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise GpuJobsError(
            f"Could not write {path}. A retry fetches again, with no new job. {error}"
        ) from error
    return str(path)
