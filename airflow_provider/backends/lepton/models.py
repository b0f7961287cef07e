"""From plain data to the SDK's models, which would drop an unknown key without a word."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from airflow_provider.backends.lepton.api import Json
from airflow_provider.job.errors import InvalidJob


def to_model(field: str, model: Any, data: Json) -> Any:
    try:
        built = model(**data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidJob(f"{field} is wrong at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    for path, known in _dropped(data, built.model_dump(by_alias=True), ""):
        raise InvalidJob(f"{field} has {path}, which Lepton's SDK does not know. There it knows: {known}.")
    return built


def _dropped(given: object, kept: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(given, Mapping) and isinstance(kept, Mapping):
        for key, value in given.items():
            if key in kept:
                yield from _dropped(value, kept[key], f"{path}{key}.")
            else:
                yield f"{path}{key}", ", ".join(kept)
    elif isinstance(given, list) and isinstance(kept, list):
        for index, (value, other) in enumerate(zip(given, kept, strict=True)):
            yield from _dropped(value, other, f"{path}{index}.")
