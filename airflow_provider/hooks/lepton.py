"""The `lepton` connection."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from airflow_provider.backends.base import Backend
from airflow_provider.backends.cloud.platform import Platform
from airflow_provider.backends.lepton.settings import Defaults, Login
from airflow_provider.hooks.base import JobHook, optional_line
from airflow_provider.hooks.cloud import cloud_backend
from airflow_provider.job.arguments import READERS
from airflow_provider.job.cloud import Mounts, parse_mounts
from airflow_provider.job.errors import InvalidJob

_BAD_HOST = (
    "The connection's host must be the workspace's URL, such as "
    "https://gateway.dgxc-lepton.nvidia.com/api/v2/workspaces/<id>."
)


class LeptonHook(JobHook):
    """Reaches a DGX Cloud Lepton workspace. It needs the extra `lepton`."""

    conn_type = "lepton"
    accepted_conn_types = ("lepton",)
    hook_name = "DGX Cloud Lepton"
    default_conn_name = "lepton_default"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__(conn_id)

    @classmethod
    def backend(cls, connection: Connection | None) -> Backend:
        if connection is None:
            raise InvalidJob("conn_id is empty. Name a connection of the type 'lepton'.")
        extras = cls._extras(connection)
        return cloud_backend(lepton_platform(connection, extras), extras)


def lepton_platform(connection: Connection, extras: Mapping[str, Any]) -> Platform:
    # Only those who use Lepton need its SDK.
    from airflow_provider.backends.lepton.platform import LeptonPlatform

    return LeptonPlatform(_login(connection), _defaults(extras))


def _login(connection: Connection) -> Login:
    workspace_id, token = (connection.login or "").strip(), (connection.password or "").strip()
    if not re.fullmatch(r"[\w.-]+", workspace_id, re.ASCII):
        raise InvalidJob("The connection's login must be the workspace id, without the token.")
    # Lepton's dashboard gives both as "<id>:<token>".
    token = token.removeprefix(f"{workspace_id}:")
    if not re.fullmatch(r"[!-~]+", token):
        raise InvalidJob("The connection's password must be the workspace's token, on one line.")
    return Login(_url(connection, workspace_id), workspace_id, token)


def _url(connection: Connection, workspace_id: str) -> str:
    host = (connection.host or "").strip().rstrip("/")
    try:
        url = urlsplit(host if "://" in host else f"https://{host}")
        port = f":{connection.port}" if connection.port and not url.port else ""
    except ValueError:
        raise InvalidJob(_BAD_HOST) from None
    if url.scheme not in ("http", "https") or not url.hostname or re.search(r"[\s@?#]", host):
        raise InvalidJob(_BAD_HOST)
    return f"{url.scheme}://{url.netloc}{port}{url.path or f'/api/v2/workspaces/{workspace_id}'}"


def _defaults(extras: Mapping[str, Any]) -> Defaults:
    pull_secrets = READERS["image_pull_secrets"](
        "The connection's image_pull_secrets", extras.get("image_pull_secrets", [])
    )
    return Defaults(
        node_group=optional_line(extras, "node_group"),
        resource_shape=optional_line(extras, "resource_shape"),
        mover_shape=optional_line(extras, "mover_shape"),
        node_reservation=optional_line(extras, "node_reservation"),
        image=optional_line(extras, "image"),
        image_pull_secrets=str(pull_secrets) if pull_secrets else None,
        mounts=_mounts(extras.get("mounts", [])),
    )


def _mounts(value: object) -> Mounts:
    """The form's field holds text: JSON, or mounts with commas between them."""
    field = "The connection's mounts"
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise InvalidJob(f"{field} is not valid JSON: {error}.") from None
    elif isinstance(value, str):
        value = [part for part in re.split(r"[,\n]", value) if part.strip()]
    return parse_mounts(field, value)
