"""Extras that hold a command line."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_text


def words_of(extras: Mapping[str, Any], name: str) -> list[str]:
    field, value = f"The connection's {name}", extras.get(name, [])
    words = value if isinstance(value, list) else _split(field, parse_text(field, value))
    return [parse_text(field, word) for word in words]


def _split(field: str, text: str) -> list[object]:
    try:
        # The form's field holds text, also when someone types a JSON list into it.
        return list(json.loads(text) if text.lstrip().startswith("[") else shlex.split(text))
    except ValueError as error:
        raise InvalidJob(f"{field} cannot be split into words: {error}.") from None
