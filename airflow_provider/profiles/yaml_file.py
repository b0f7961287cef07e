"""Read a profile's YAML as people write it."""

import re
from collections.abc import Callable
from copy import copy
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import MEGABYTE
from airflow_provider.profiles.keys import normal_key

MAX_FILE_BYTES = MEGABYTE
MAX_VALUES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
# These are passed on as data. Elsewhere, 12:00:00 must not become 43200, nor 0123 be read as octal.
_DATA_KEYS = ("configs", "custom_spec", "array")
_FLAG_KEYS = ("sbatch", "srun")
_GUESSED = {f"{_TAG}{name}" for name in ("int", "float", "bool", "timestamp", "value")}
# PyYAML takes 1e-4 for text.
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidJob(f"Cannot read the profile {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidJob(f"The profile {path} is larger than 1 MB. Ship large files with code=.")
    try:
        content = _parse(data)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidJob(f"The profile {path} is not valid YAML{_cause(error)}") from None
    if not (content and isinstance(content, dict)):
        raise InvalidJob(f"The profile {path} must hold keys and values, such as 'partition: batch'.")
    return {str(key): value for key, value in content.items()}


def _parse(data: bytes) -> object:
    loader = yaml.SafeLoader(data)
    if (root := loader.get_single_node()) is None:
        return None
    _Walk().visit(root, depth=0)
    if not isinstance(root, yaml.MappingNode):
        return None
    loader.flatten_mapping(root)
    root.value = [(_copy(key, _as_text), _typed(normal_key(key.value), value)) for key, value in root.value]
    try:
        return loader.construct_document(root)
    except (AttributeError, LookupError):  # How PyYAML fails on such as `!!bool maybe`.
        raise ValueError("a value does not fit its !! tag") from None


class _Walk:
    """It counts each use of an alias, so a bomb or a loop ends it."""

    def __init__(self) -> None:
        self._values = 0

    def visit(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise _fault(node, f"it has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            for item in chain.from_iterable(node.value):
                self.visit(item, depth + 1)
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.visit(item, depth + 1)


def _typed(key: str, node: yaml.Node) -> yaml.Node:
    if node.tag == f"{_TAG}null" and not node.value:
        # A key with only comments beneath it is an empty section. Only a written null removes a setting.
        return yaml.MappingNode(f"{_TAG}map", [])
    return _copy(node, _as_data if key in _DATA_KEYS else _as_flag if key in _FLAG_KEYS else _as_text)


def _copy(node: yaml.Node, tag_of: Callable[[yaml.ScalarNode], str]) -> yaml.Node:
    """An alias shares its node with places that read it in another way."""
    node = copy(node)
    if isinstance(node, yaml.MappingNode):
        key_tag = _as_data if tag_of is _as_data else _as_text
        node.value = [(_copy(key, key_tag), _copy(value, tag_of)) for key, value in node.value]
    elif isinstance(node, yaml.ScalarNode):
        node.tag = tag_of(node)
    else:
        node.value = [_copy(item, tag_of) for item in node.value]
    return node


def _as_text(node: yaml.ScalarNode) -> str:
    return f"{_TAG}str" if node.tag in _GUESSED else node.tag


def _as_flag(node: yaml.ScalarNode) -> str:
    return node.tag if node.tag == f"{_TAG}bool" else _as_text(node)


def _as_data(node: yaml.ScalarNode) -> str:
    if node.style is None and _EXPONENT.fullmatch(node.value):
        return f"{_TAG}float"
    return _as_text(node) if ":" in node.value else node.tag


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
            if key.value in seen:
                raise _fault(key, f"the key {key.value!r} is there twice")
            seen.add(key.value)


def _fault(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _cause(error: Exception) -> str:
    """Without the line's own text, which may hold a secret."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        hint = "Indent with spaces, and quote a value that starts with {, * or @, or that holds ': '."
        is_syntax = error.context is not None or type(error) is not yaml.MarkedYAMLError
        return (
            f" at line {error.problem_mark.line + 1}: {error.problem}. {hint if is_syntax else ''}".rstrip()
        )
    if isinstance(error, yaml.reader.ReaderError):
        return f": {error.reason}, near byte {error.position}. Save it as UTF-8."
    return ": it is nested too deeply." if isinstance(error, RecursionError) else f": {error}."
