"""The `dgx_cloud` connection."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_provider.backends.base import Backend
from airflow_provider.backends.cloud.platform import Platform
from airflow_provider.backends.dgx_cloud.settings import Defaults, Login
from airflow_provider.hooks.base import JobHook, optional_line
from airflow_provider.hooks.cloud import cloud_backend
from airflow_provider.job.arguments import parse_names
from airflow_provider.job.cloud import Mounts, parse_mounts
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_text


class DGXCloudHook(JobHook):
    """Reaches DGX Cloud, or any other Run:ai, as an application."""

    conn_type = "dgx_cloud"
    accepted_conn_types = ("dgx_cloud",)
    hook_name = "DGX Cloud"
    default_conn_name = "dgx_cloud_default"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__(conn_id)

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        if connection is None:
            raise InvalidJob("conn_id is empty. Name a connection of the type 'dgx_cloud'.")
        extras = cls._extras(connection)
        return cloud_backend(runai_platform(connection, extras), extras)


def runai_platform(connection: Connection, extras: Mapping[str, Any]) -> Platform:
    # Only those who connect wait for the import of requests.
    from airflow_provider.backends.dgx_cloud.platform import RunaiPlatform

    return RunaiPlatform(_login(connection, extras), _defaults(extras))


def _login(connection: Connection, extras: Mapping[str, Any]) -> Login:
    client_id, secret = (connection.login or "").strip(), (connection.password or "").strip()
    if not (client_id and secret):
        raise InvalidJob(
            "The connection needs a Run:ai application's client id as login, and its secret as password."
        )
    ca_cert = parse_text("The connection's ca_cert", extras.get("ca_cert", "")).strip()
    return Login(_url(connection), client_id, secret, ca_cert or None)


def _url(connection: Connection) -> str:
    host = (connection.host or "").strip()
    try:
        parts = urlsplit(host if "://" in host else f"https://{host}")
        port = f":{connection.port}" if connection.port and not parts.port else ""
    except ValueError:
        parts, port = urlsplit(""), ""
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s@]", parts.netloc):
        raise InvalidJob("The connection's host must be Run:ai's address, such as https://example.run.ai.")
    # NeMo Run's base_url ends so.
    return f"{parts.scheme}://{parts.netloc}{port}{parts.path.rstrip('/').removesuffix('/api/v1')}"


def _defaults(extras: Mapping[str, Any]) -> Defaults:
    return Defaults(
        project=optional_line(extras, "project"),
        cluster_id=optional_line(extras, "cluster_id"),
        image=optional_line(extras, "image"),
        pvcs=_pvcs(extras.get("pvcs", [])),
        node_pools=parse_names("The connection's node_pools", extras.get("node_pools", [])),
    )


def _pvcs(value: object) -> Mounts:
    """The form's field holds text: JSON, or mounts with commas between them."""
    field = "The connection's pvcs"
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith(("[", "{")) else value.split(",")
        except ValueError as error:
            raise InvalidJob(f"{field} is not valid JSON: {error}. Write 'claim:/target'.") from None
    return parse_mounts(field, value)
