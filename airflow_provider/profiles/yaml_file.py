"""Read a profile's YAML as people write it."""

from pathlib import Path
from typing import Any

import yaml

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import MEGABYTE

MAX_FILE_BYTES = MEGABYTE
MAX_VALUES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
# These are passed on as data. Elsewhere, 12:00:00 must not become 43200, nor 0123 be read as octal.
_DATA_KEYS = ("configs", "custom_spec", "array")
_GUESSED = {f"{_TAG}{name}" for name in ("int", "float", "bool", "timestamp", "value")}


def read_yaml(path: Path) -> dict[Any, Any]:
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
    return content


def _parse(data: bytes) -> object:
    loader = yaml.SafeLoader(data)
    if (root := loader.get_single_node()) is None:
        return None
    _Walk().visit(root, depth=0, is_data=False)
    return loader.construct_document(root)


class _Walk:
    """Keeps scalars as they were typed. It counts each use of an alias, so a bomb or a loop ends it."""

    def __init__(self) -> None:
        self._values = 0

    def visit(self, node: yaml.Node, depth: int, is_data: bool) -> None:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise _fault(node, f"it has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            for key, value in node.value:
                self.visit(key, depth + 1, is_data)
                self.visit(value, depth + 1, is_data or (depth == 0 and key.value in _DATA_KEYS))
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.visit(item, depth + 1, is_data)
        elif node.tag in _GUESSED and (not is_data or ":" in node.value):
            node.tag = f"{_TAG}str"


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
        return f" at line {error.problem_mark.line + 1}: {error.problem}. {hint if is_syntax else ''}".rstrip()
    if isinstance(error, yaml.reader.ReaderError):
        return f": {error.reason}, near byte {error.position}. Save it as UTF-8."
    return ": it is nested too deeply." if isinstance(error, RecursionError) else f": {error}."
