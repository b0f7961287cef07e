"""From an HTTP reply to its content, or to the right kind of error."""

import json
import time
from collections.abc import Iterable
from email.utils import parsedate_to_datetime
from typing import Any

import requests

from airflow_provider.job.errors import Outage, Refused

Json = dict[str, Any]
_LONGEST_MESSAGE = 500


class Rejected(Refused):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def is_passing(status: int) -> bool:
    return status in (408, 429) or status >= 500


def content(reply: requests.Response, *required: str) -> Json:
    try:
        body = reply.json()
    except ValueError:
        body = None
    if not isinstance(body, dict) or any(key not in body for key in required):
        # A proxy's maintenance page looks like this.
        raise Outage(
            f"The answer to {_call(reply)} is not Run:ai's. If it lasts, check the connection's host."
        )
    return body


def failure(reply: requests.Response, hidden: Iterable[str] = ()) -> Outage | Rejected:
    status = reply.status_code
    message = f"Run:ai answered {status} to {_call(reply)}: {_words(reply, hidden)}."
    if is_passing(status):
        return Outage(message)
    if reply.is_redirect:
        message += " Set the connection's host to the address that it redirects to."
    if status in (401, 403):
        message += " Give the connection's application a role in the project that allows this."
    return Rejected(message, status)


def retry_after(reply: requests.Response) -> float:
    """Seconds, from either of the header's forms."""
    value = reply.headers.get("Retry-After", "").strip()
    try:
        return float(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0.0


def _call(reply: requests.Response) -> str:
    return f"{reply.request.method} {reply.url.partition('?')[0]}"


def _words(reply: requests.Response, hidden: Iterable[str]) -> str:
    try:
        body = content(reply, "message")
    except Outage:
        return reply.reason
    words = ": ".join(str(body[key]) for key in ("message", "details") if body.get(key))
    for value in sorted(filter(None, hidden), key=len, reverse=True):
        words = words.replace(json.dumps(value)[1:-1], "***").replace(value, "***")
    return words[:_LONGEST_MESSAGE].rstrip(".")
