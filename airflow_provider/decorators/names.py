"""The names that a function takes from its module, or from a function around it."""

import builtins
import dis
from collections.abc import Iterator
from types import CodeType, FunctionType

_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# Python reads these itself, in the body of a class.
_IMPLICIT = {"__name__", "__annotations__"}


def outside_names(function: FunctionType) -> list[str]:
    """The signature does not count: its annotations are dropped, and its defaults travel as values."""
    code = function.__code__
    blocks = list(_blocks(code))
    read = {name for block in blocks for name in _names(block, *_READS) - _names(block, "STORE_NAME")}
    assigned = {name for block in blocks for name in _names(block, "STORE_GLOBAL")}
    at_hand = (vars(builtins).keys() | assigned) - function.__globals__.keys()
    return sorted(((read - at_hand) | set(code.co_freevars)) - _IMPLICIT - {code.co_name})


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _names(code: CodeType, *operations: str) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname in operations}
