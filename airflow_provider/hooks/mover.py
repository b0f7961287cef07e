"""Choose the route by which code reaches a cloud's volume."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from airflow_provider.backends.cloud.mover import Mover
from airflow_provider.backends.cloud.mover.ledger import Ledger
from airflow_provider.backends.cloud.mover.mounted import MountedMover
from airflow_provider.backends.cloud.mover.routes import InlineRoute, Route, StagedRoute
from airflow_provider.backends.cloud.mover.workloads import WorkloadMover
from airflow_provider.backends.cloud.platform import Platform
from airflow_provider.hooks.base import optional_line
from airflow_provider.hooks.ledger import LedgerVariable
from airflow_provider.hooks.staging import StagingBucket
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_duration

DEFAULT_IMAGE = "busybox:1.37.0"
DEFAULT_TIMEOUT = "30m"
# No password and no query, since the URL is shown in logs.
_STAGING_URL = re.compile(r"[a-z][a-z0-9]*://([\w.-]*@)?[\w.-]+(/[^?#]*)?")


def mover_for(platform: Platform, root_dir: str, extras: Mapping[str, Any]) -> Mover:
    """Does no I/O."""
    if mounted_at := optional_line(extras, "mounted_at"):
        return _mounted(mounted_at)
    return WorkloadMover(
        platform,
        root_dir,
        _route(optional_line(extras, "staging_url")),
        Ledger(LedgerVariable(platform.site, root_dir)),
        optional_line(extras, "mover_image") or DEFAULT_IMAGE,
        parse_duration("The connection's mover_timeout", extras.get("mover_timeout", DEFAULT_TIMEOUT)),
    )


def _mounted(path: str) -> Mover:
    if not path.startswith("/"):
        raise InvalidJob(
            "The connection's mounted_at must be the full path at which the worker sees root_dir, "
            "such as /mnt/data/gpujobs."
        )
    return MountedMover(posixpath.normpath(path))


def _route(staging_url: str | None) -> Route:
    if not staging_url:
        return InlineRoute()
    if not _STAGING_URL.fullmatch(staging_url):
        raise InvalidJob(
            "The connection's staging_url must look like s3://conn_id@bucket/prefix. "
            "Keep the store's keys in the connection that it names."
        )
    return StagedRoute(StagingBucket(staging_url))
