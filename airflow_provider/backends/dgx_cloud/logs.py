"""New lines from a download that always starts at the log's first byte."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

import requests

from airflow_provider.backends.cloud.platform import LogPage
from airflow_provider.backends.dgx_cloud.client import Client
from airflow_provider.backends.dgx_cloud.replies import Rejected
from airflow_provider.backends.dgx_cloud.workloads import Place
from airflow_provider.job.errors import Outage
from airflow_provider.job.values import MEGABYTE

PAGE_BYTES = 8 * MEGABYTE
_BLOCK_BYTES = 64 * 1024


@dataclass(frozen=True)
class Cursor:
    """A new pod may have the old one's name, so only the bytes tell whether it is the same log."""

    size: int = 0
    digest: bytes = hashlib.sha256().digest()


def read_log(client: Client, cluster_url: str, name: str, place: Place, cursor: Cursor) -> LogPage:
    workloads = f"{cluster_url}/cluster-api/api/v1/{quote(place.project)}/workloads"
    url = f"{workloads}/{_path(name, place)}/logs/download"
    params = {"pod": f"{name}-{place.framework.head_role}-0"} if place.is_distributed else {}
    try:
        for start in (cursor, Cursor()):
            with client.send("GET", url, params=params, stream=True) as reply:
                if page := _page_after(start, reply.iter_content(_BLOCK_BYTES)):
                    return page if page.text else LogPage(b"", cursor)
    except Rejected as error:
        # Kubernetes answers 400 for a container that has not started.
        if error.status not in (400, 404):
            raise
    except requests.RequestException as error:
        raise Outage(f"The log of {name} broke off: {error}") from error
    return LogPage(b"", cursor)


def _path(name: str, place: Place) -> str:
    """As Run:ai's console builds it."""
    if place.external_name:
        return f"external/external/{quote(place.external_name)}"
    return f"{place.type}/{place.framework.name.lower() if place.is_distributed else 'runai'}/{name}"


def _page_after(cursor: Cursor, blocks: Iterable[bytes]) -> LogPage | None:
    """`None` if the log does not start with what the cursor has seen."""
    seen, to_skip, new, is_last = hashlib.sha256(), cursor.size, bytearray(), True
    for block in blocks:
        seen.update(block[:to_skip])
        new += block[to_skip:]
        to_skip = max(0, to_skip - len(block))
        if len(new) >= PAGE_BYTES and b"\n" in block:
            is_last = False
            break
    if seen.digest() != cursor.digest:
        return None
    text = bytes(new[: new.rfind(b"\n") + 1])
    seen.update(text)
    return LogPage(text, Cursor(cursor.size + len(text), seen.digest()), is_last)
