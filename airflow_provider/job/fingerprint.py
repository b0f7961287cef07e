"""Tell whether a task's arguments have changed. Task state keeps these, so they are a stored format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields


class Fingerprinted:
    """A value that says itself which of its fields count."""

    @property
    def fingerprint(self) -> str:
        raise NotImplementedError


def fingerprint(value: object) -> str:
    """Equal for equal arguments, also in a later release that knows more of them."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Fingerprinted):
        return value.fingerprint
    if hasattr(value, "__dataclass_fields__"):
        return {type(value).__name__: given_fields(value)}
    return str(value)


def given_fields(value: object) -> dict[str, object]:
    settings = ((each, getattr(value, each.name)) for each in fields(value))  # type: ignore[arg-type]
    return {each.name: setting for each, setting in settings if setting not in (each.default, {})}
