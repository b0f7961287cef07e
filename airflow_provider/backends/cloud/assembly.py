"""Make a backend of a cloud's platform, by the extras that all clouds' connections share."""

import posixpath

from airflow_provider.backends.base import Backend
from airflow_provider.backends.cloud.backend import CloudBackend
from airflow_provider.backends.cloud.mover.choice import mover_for
from airflow_provider.backends.cloud.platform import Platform
from airflow_provider.backends.connection import ConnectionFields
from airflow_provider.backends.services import Services
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.layout import Roots


def cloud_backend(platform: Platform, connection: ConnectionFields, services: Services) -> Backend:
    root_dir = _path_in_pod(connection, "root_dir")
    if root_dir is None:
        raise InvalidJob("The connection has no root_dir. Set it to a directory on a volume that jobs mount.")
    roots = Roots(root_dir, _path_in_pod(connection, "checkpoint_root"))
    lost_after = connection.duration("lost_after", "5m")
    return CloudBackend(platform, roots, mover_for(platform, root_dir, connection, services), lost_after)


def _path_in_pod(connection: ConnectionFields, name: str) -> str | None:
    path = connection.line(name)
    if path and not path.startswith("/"):
        raise InvalidJob(
            f"The connection's {name} must be a full path inside the pod, such as /data/gpujobs."
        )
    return path and posixpath.normpath(path)
