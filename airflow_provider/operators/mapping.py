"""What a mapped task's arguments are, and which of them come from upstream."""

from collections.abc import Iterator, Mapping
from typing import Any

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator


def written_arguments(task: MappedOperator) -> Iterator[Mapping[str, object]]:
    """Sets of arguments that the DAG file holds, each with those of `partial()`."""
    yield task.partial_kwargs
    given: Any = task.expand_input.value
    if isinstance(given, dict):
        lists = {name: values for name, values in given.items() if isinstance(values, list | tuple)}
        elements = [{name: value} for name, values in lists.items() for value in values]
    else:
        elements = [] if isinstance(given, XComArg) else [each for each in given if isinstance(each, dict)]
    for element in elements:
        yield {**task.partial_kwargs, **element}


def upstream_names(task: BaseOperator, context: Context) -> list[str]:
    """The arguments that `expand_kwargs()` filled from XCom. Airflow takes them for the DAG author's own."""
    mapped = task.dag.task_dict.get(task.task_id) if task.has_dag() else None
    if not isinstance(mapped, MappedOperator):
        return []
    expand_input = mapped._get_specified_expand_input()
    given: Any = expand_input.value
    if isinstance(given, dict):
        return []
    if not isinstance(given, XComArg) and not isinstance(given[context["ti"].map_index], XComArg):
        return []
    arguments, _ = expand_input.resolve(context)
    return list(arguments)
