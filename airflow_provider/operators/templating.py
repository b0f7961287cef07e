"""Airflow's templating, mended for shell text, frozen values and `job_var()`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import jinja2
from airflow.sdk import BaseOperator, Context, literal

from airflow_provider.job.variables import seal, unseal

_Literal = type(literal(None))


class TemplatedOperator(BaseOperator):
    expanding_fields: ClassVar[tuple[str, ...]] = ()

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        # Jinja would read bash's `${#array[@]}` as a comment, and change line ends.
        if isinstance(content, str) and not _is_template(content):
            return content
        # Airflow renders an object in place, so tasks that share one would see each other's values.
        if _has_template_fields(content) and id(content) not in (seen_oids or ()):
            return _map_fields(
                content, lambda value: self.render_template(value, context, jinja_env, seen_oids)
            )
        return super().render_template(content, context, jinja_env, seen_oids)

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        """Only a `job_var()` that stood in the DAG file is still one after rendering."""
        fields = self.expanding_fields if parent is self else ()
        for name in fields:
            # Airflow has "seen" the values that a mapped task got from upstream.
            if id(value := getattr(self, name)) not in seen_oids:
                setattr(self, name, _map_text(value, seal))
        super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
        for name in fields:
            setattr(self, name, _map_text(getattr(self, name), unseal))


def known_now(arguments: Mapping[str, object]) -> dict[str, object]:
    """The arguments that rendering will not change."""
    return {name: value for name, value in arguments.items() if not any(map(_is_pending, _leaves(value)))}


def with_stand_ins(value: object) -> object:
    """A dict whose templated values are replaced by plain text, so that its keys can be checked now."""
    if not isinstance(value, dict):
        return value
    return {key: item if known_now({"": item}) else "x" for key, item in value.items()}


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _is_pending(leaf: object) -> bool:
    if isinstance(leaf, str):
        return _is_template(leaf)
    return callable(leaf) or (hasattr(leaf, "resolve") and not isinstance(leaf, os.PathLike))


def _leaves(value: Any) -> Iterator[object]:
    if _has_template_fields(value):
        value = [getattr(value, name) for name in value.template_fields]
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _has_template_fields(value: object) -> bool:
    return (
        dataclasses.is_dataclass(value) and hasattr(value, "template_fields") and not isinstance(value, type)
    )


def _map_fields(value: Any, change: Callable[[Any], Any]) -> Any:
    return dataclasses.replace(
        value, **{name: change(getattr(value, name)) for name in value.template_fields}
    )


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, _Literal):
        return literal(_map_text(value.value, change))
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    if _has_template_fields(value):
        return _map_fields(value, lambda item: _map_text(item, change))
    return value
