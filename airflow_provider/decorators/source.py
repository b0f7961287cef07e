"""A function's source text, which is all of it that travels."""

import __future__

import ast
import inspect
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType

from airflow_provider.decorators.names import outside_names
from airflow_provider.job.errors import InvalidJob

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Source:
    """`text` starts at `def`, indented as it is in `file`, where that is line number `line`."""

    text: str
    file: str
    line: int
    postpones_annotations: bool


def read_source(given: object) -> Source:
    """Raises InvalidJob unless the function can run with nothing of its file around it."""
    function = _plain_function(given)
    _check_names(function)
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        node = _definitions("".join(lines))[code.co_name, code.co_firstlineno]
    except (OSError, KeyError, SyntaxError) as error:
        raise InvalidJob(
            f"The source of {code.co_name}() cannot be read, and the job needs it. Define it in a .py file."
        ) from error
    return Source(
        text="".join(lines[node.lineno - 1 : node.end_lineno]),
        file=code.co_filename,
        line=node.lineno,
        postpones_annotations=bool(code.co_flags & __future__.annotations.compiler_flag),
    )


def _plain_function(given: object) -> FunctionType:
    if hasattr(given, "__wrapped__"):
        raise InvalidJob(
            f"{getattr(given, '__name__', 'The function')}() has another decorator, which would not reach "
            "the job. Apply that one inside the function, to a function defined there."
        )
    if not isinstance(given, FunctionType) or given.__code__.co_name == "<lambda>":
        raise InvalidJob(
            f"A job's decorator takes a function made with def, and arguments by name. It got {given!r}."
        )
    if inspect.isgeneratorfunction(given) or inspect.isasyncgenfunction(given):
        raise InvalidJob(f"{given.__name__}() yields, so a call would run none of it. Return a list.")
    return given


def _check_names(function: FunctionType) -> None:
    if names := outside_names(function):
        code = function.__code__
        raise InvalidJob(
            f"{code.co_name}() uses {', '.join(map(repr, names))} from outside itself "
            f"({code.co_filename}, line {code.co_firstlineno}), and only its own source reaches the job. "
            "Import or define each inside the function, or pass it as an argument."
        )


@lru_cache(maxsize=8)
def _definitions(text: str) -> dict[tuple[str, int], _Definition]:
    """By name and first line, which for Python is that of the first decorator."""
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, _Definition)]
    return {(node.name, min(each.lineno for each in (node, *node.decorator_list))): node for node in nodes}
