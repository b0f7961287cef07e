"""Mounts, and what only the clouds take: secrets that a platform holds, and raw parts of a request."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_mapping, parse_text
from airflow_provider.job.variables import parse_plain_line, without_markers

_MOUNT = re.compile(r"(.+):(/[^:]*)(?::(ro|rw))?", re.IGNORECASE)


@dataclass(frozen=True)
class PlatformSecret:
    """A secret by the platform's own name, and on Run:ai one of its keys."""

    name: str
    key: str | None = None


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False


# A dict is the platform's own mount object.
Mounts = tuple[Mount | Mapping[str, Any], ...]


def parse_platform_secret(field: str, value: Mapping[object, object]) -> PlatformSecret:
    parts = {name: parse_plain_line(field, text).strip() for name, text in value.items()}
    if not parts.get("name") or not parts.keys() <= {"name", "key"}:
        raise InvalidJob(
            f"{field} must be a Variable's key, or a platform's secret as {{'name': ..., 'key': ...}}."
        )
    return PlatformSecret(parts["name"], parts.get("key") or None)


def parse_mounts(field: str, value: object) -> Mounts:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(
        parse_json_object(field, item) if isinstance(item, Mapping) else _mount(field, item) for item in items
    )


def parse_json_object(field: str, value: object) -> Mapping[str, Any]:
    try:
        text = json.dumps(dict(parse_mapping(field, value)), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        if isinstance(error, InvalidJob):
            raise
        raise InvalidJob(f"{field} cannot be sent as JSON: {error}. Use plain values.") from None
    plain: Mapping[str, Any] = json.loads(without_markers(field, text))
    return plain


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts merge at every depth, `None` removes a key, and any other value replaces what was there."""
    result = dict(base)
    for key, change in changes.items():
        if change is None:
            result.pop(key, None)
        elif isinstance(change, Mapping) and isinstance(result.get(key), Mapping):
            result[key] = merged(result[key], change)
        else:
            result[key] = change
    return result


def _mount(field: str, value: object) -> Mount:
    match = _MOUNT.fullmatch(parse_plain_line(field, parse_text(field, value).strip()))
    if not match or ".." in PurePosixPath(match[2]).parts:
        raise InvalidJob(f"{field} holds {value!r}. Write 'source:/target' or 'source:/target:ro'.")
    return Mount(match[1], str(PurePosixPath(match[2])), (match[3] or "").lower() == "ro")
