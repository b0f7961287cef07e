"""Values as JSON, for task state, triggers and run directories. Only add fields, with defaults."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object) -> Any:
    return _adapter(type(value)).dump_python(value, mode="json")


def from_json(kind: type[T], data: object) -> T:
    adapter: TypeAdapter[T] = _adapter(kind)
    return adapter.validate_python(data)
