"""What the clouds' connections share."""

import posixpath
from collections.abc import Mapping
from typing import Any

from airflow_provider.backends.base import Backend
from airflow_provider.backends.cloud.backend import CloudBackend
from airflow_provider.backends.cloud.platform import Platform
from airflow_provider.hooks.base import optional_line
from airflow_provider.hooks.mover import mover_for
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.layout import Roots
from airflow_provider.job.values import parse_duration


def cloud_backend(platform: Platform, extras: Mapping[str, Any]) -> Backend:
    root_dir = _path_in_pod(extras, "root_dir")
    if root_dir is None:
        raise InvalidJob("The connection has no root_dir. Set it to a directory on a volume that jobs mount.")
    roots = Roots(root_dir, _path_in_pod(extras, "checkpoint_root"))
    lost_after = parse_duration("The connection's lost_after", extras.get("lost_after", "5m"))
    return CloudBackend(platform, roots, mover_for(platform, root_dir, extras), lost_after)


def _path_in_pod(extras: Mapping[str, Any], name: str) -> str | None:
    path = optional_line(extras, name)
    if path and not path.startswith("/"):
        raise InvalidJob(
            f"The connection's {name} must be a full path inside the pod, such as /data/gpujobs."
        )
    return path and posixpath.normpath(path)
