"""The arguments of one call: those that the DAG passes, the defaults, and those from Airflow's context."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from airflow_provider.decorators.values import encode
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.variables import marked_names
from airflow_provider.operators.templating import known_now, leaves

# The others are live objects, or change from try to try.
CONTEXT_KEYS = (
    "params",
    "run_id",
    "ds",
    "ds_nodash",
    "ts",
    "ts_nodash",
    "logical_date",
    "data_interval_start",
    "data_interval_end",
)

Function = Callable[..., Any]


def check_arguments(function: Function, args: Collection[object], kwargs: Mapping[str, object]) -> None:
    """Refuse now, when the DAG is parsed, what could not travel later."""
    _defaults(function)
    given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
    for name, value in given.items():
        if marked := [each for leaf in leaves(value) if isinstance(leaf, str) for each in marked_names(leaf)]:
            raise InvalidJob(
                f"{_label(function, name)} holds job_var({marked[0]!r}). "
                f"Read os.environ[{marked[0]!r}] in the function."
            )
    for name, value in known_now(given).items():
        encode(_label(function, name), value)


def check_context(function: Function, args: Collection[object], kwargs: Mapping[str, object]) -> None:
    """Only for a whole call: a mapped task may yet fill a parameter that is named like a context key."""
    _context_names(function, args, kwargs)


def encode_call(
    function: Function, args: Collection[object], kwargs: Mapping[str, object], context: Mapping[str, Any]
) -> dict[str, object]:
    from_context = {name: context.get(name) for name in _context_names(function, args, kwargs)}
    return {
        "args": [encode(_label(function, number), value) for number, value in enumerate(args, 1)],
        "kwargs": _by_name(function, {**kwargs, **from_context}),
        "defaults": _defaults(function),
    }


def _context_names(function: Function, args: Collection[object], kwargs: Mapping[str, object]) -> list[str]:
    signature = inspect.signature(function)
    given = signature.bind_partial(*args, **kwargs).arguments
    names = [
        name
        for name, each in signature.parameters.items()
        if name in KNOWN_CONTEXT_KEYS
        and name not in given
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if live := next((name for name in names if name not in CONTEXT_KEYS), None):
        raise InvalidJob(
            f"{function.__name__}() asks for Airflow's {live!r}, which cannot travel to the job. "
            "Pass what you need of it as a template, such as '{{ ti.map_index }}', or rename the parameter."
        )
    return names


def _defaults(function: Function) -> dict[str, object]:
    parameters = inspect.signature(function).parameters.values()
    return _by_name(
        function, {each.name: each.default for each in parameters if each.default is not each.empty}
    )


def _by_name(function: Function, values: Mapping[str, object]) -> dict[str, object]:
    return {name: encode(_label(function, name), value) for name, value in values.items()}


def _label(function: Function, argument: str | int) -> str:
    return f"{function.__name__}()'s argument {argument}"
