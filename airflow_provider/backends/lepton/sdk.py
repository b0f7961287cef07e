"""The only import of `leptonai`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider.job.errors import InvalidJob

_CACHE_DIR = "LEPTON_CACHE_DIR"


@contextmanager
def _without_login_file() -> Iterator[None]:
    """The import reads `lep login`'s file from the home directory, and fails if that is damaged."""
    before = os.environ.get(_CACHE_DIR)
    os.environ[_CACHE_DIR] = os.devnull
    try:
        yield
    finally:
        if before is None:
            del os.environ[_CACHE_DIR]
        else:
            os.environ[_CACHE_DIR] = before


try:
    with _without_login_file():
        from leptonai.api.v2 import APIClient
        from leptonai.api.v2.job_validation import validate_job_create, validate_mount_path
        from leptonai.api.v2.types.deployment import Mount
        from leptonai.api.v2.types.job import LeptonJob
        from leptonai.api.v2.types.secret import SecretItem
except ImportError as error:
    raise InvalidJob(
        f"A Lepton connection needs leptonai 0.47 on workers and triggerers ({error}). "
        'In a checkout of airflow-provider-gpu-jobs, run: pip install ".[lepton]"'
    ) from None

__all__ = ["APIClient", "LeptonJob", "Mount", "SecretItem", "validate_job_create", "validate_mount_path"]
