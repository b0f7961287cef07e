"""The `configs` argument: file names and the text that they get."""

import json
import os
from collections.abc import Mapping
from datetime import date
from pathlib import PurePosixPath

import yaml

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import MEGABYTE, parse_mapping, parse_text
from airflow_provider.job.variables import without_markers

MAX_CONFIG_CHARACTERS = 16 * MEGABYTE
_MAX_NAME_BYTES = 255


def parse_configs(field: str, value: object) -> Mapping[str, str]:
    configs: dict[str, str] = {}
    for key, content in parse_mapping(field, value).items():
        path = _relative_path(field, key)
        for other in map(PurePosixPath, configs):
            if path.is_relative_to(other) or other.is_relative_to(path):
                raise InvalidJob(f"{field} has both {str(other)!r} and {key!r}, which collide. Rename one.")
        name = f"{field}[{key!r}]"
        configs[str(path)] = without_markers(
            name, parse_text(name, _text(name, path.suffix.lower(), content))
        )
    if sum(map(len, configs.values())) > MAX_CONFIG_CHARACTERS:
        raise InvalidJob(f"{field} holds more than 16 MB. Ship large files with code=.")
    return configs


def _relative_path(field: str, key: object) -> PurePosixPath:
    path = PurePosixPath(parse_text(f"A name in {field}", key))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise InvalidJob(
            f"{field} has the name {key!r}, which is not inside JOB_CONFIG_DIR. "
            "Use a relative name without '..', such as 'train.yaml'."
        )
    if any(len(part.encode(errors="surrogateescape")) > _MAX_NAME_BYTES for part in path.parts):
        raise InvalidJob(f"{field} has a name of more than {_MAX_NAME_BYTES} bytes: {key!r}. Shorten it.")
    return path


def _text(field: str, suffix: str, content: object) -> object:
    if not isinstance(content, Mapping | list | tuple):
        return content
    try:
        if suffix == ".json":
            return json.dumps(_plain(content), indent=2, ensure_ascii=False) + "\n"
        if suffix in (".yaml", ".yml"):
            return _yaml(_plain(content))
    except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidJob(f"{field} cannot be written as {suffix}: {error}. Use plain values.") from error
    raise InvalidJob(f"{field} is not text, so its name must end in .json, .yaml or .yml.")


def _yaml(content: object) -> str:
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    # A reader takes a bare U+0085 for a line break and folds it into a space.
    return yaml.safe_dump(content, sort_keys=False) if "\x85" in text else text


def _plain(value: object) -> object:
    """A path, and the date that native rendering gives, are written as text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
