"""A job's collected log, read forward by time."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_provider.backends.cloud.platform import LogPage, Workload
from airflow_provider.backends.cloud.story import marker
from airflow_provider.backends.lepton.api import Api, NotFound
from airflow_provider.backends.lepton.states import Detail
from airflow_provider.job.errors import Outage

PAGE_LINES = 5_000
MOST_LINES = 10_000
_CLOCK_SKEW_NS = 3600 * 10**9
_UNKNOWN_AGE_NS = 28 * 24 * 3600 * 10**9

_Line = tuple[int, str]


@dataclass(frozen=True)
class Cursor:
    """More lines may come with the last one's time, so that instant is read again, less what was `seen`."""

    time_ns: int
    seen: tuple[str, ...] = ()


def read_page(api: Api, workload: Workload, cursor: object | None) -> LogPage:
    after = cursor if isinstance(cursor, Cursor) else Cursor(_beginning(workload))
    limit = min(PAGE_LINES + len(after.seen), MOST_LINES)
    lines = _fetch(api, workload, after.time_ns, limit)
    is_last = len(lines) < limit
    # Another pod's line may be collected sooner than earlier ones of pod 0, so it must not move the cursor.
    aside = f"{marker(workload.name)}note "
    fresh = [line for line in _unseen(lines, after) if not line[1].startswith(aside)]
    if not fresh:
        # The API has no way into an instant that holds more lines than a page.
        return LogPage(b"", after if is_last else Cursor(lines[-1][0] + 1), is_last)
    last = fresh[-1][0]
    seen = (*(after.seen if last == after.time_ns else ()), *(text for at, text in fresh if at == last))
    text = "".join(f"{text}\n" for _, text in fresh)
    return LogPage(text.encode(errors="replace"), Cursor(last, seen), is_last)


def _beginning(workload: Workload) -> int:
    if isinstance(workload.detail, Detail) and workload.detail.created_at_ms:
        return max(1, workload.detail.created_at_ms * 10**6 - _CLOCK_SKEW_NS)
    return time.time_ns() - _UNKNOWN_AGE_NS


def _fetch(api: Api, workload: Workload, start: int, limit: int) -> Sequence[_Line]:
    end = max(start, time.time_ns()) + _CLOCK_SKEW_NS
    query = {"name_or_job": workload.id, "start": start, "end": end, "limit": limit, "direction": "forward"}
    try:
        return _lines(api.call(lambda client: client.log.get_log(**query)))
    except NotFound:
        return []


def _lines(answer: Any) -> Sequence[_Line]:
    try:
        entries = [entry for stream in answer["data"].get("result") or [] for entry in stream["values"] or []]
        lines = [(int(entry[0]), entry[1].removesuffix("\n")) for entry in entries]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Outage("Lepton's answer to a request for a log cannot be read.") from None
    return sorted(lines, key=lambda line: line[0])


def _unseen(lines: Sequence[_Line], after: Cursor) -> Sequence[_Line]:
    repeats, unseen = Counter(after.seen), []
    for at, text in lines:
        if at == after.time_ns and repeats[text]:
            repeats[text] -= 1
        elif at >= after.time_ns:
            unseen.append((at, text))
    return unseen
