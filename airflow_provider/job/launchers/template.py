"""The user's own shell text around the command."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import ClassVar

import jinja2
import jinja2.meta
import jinja2.sandbox

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers.base import Launcher
from airflow_provider.job.launchers.fields import label
from airflow_provider.job.values import is_blank, parse_mapping, parse_text
from airflow_provider.job.variables import JOB_VARIABLES, VARIABLE_NAME, job_var, marked_names, shell_word

_OF_A_MEMBER = re.compile(r"JOB_(HOSTS?|PORT)_[A-Z0-9_]+")


@dataclass(frozen=True)
class TemplateLauncher(Launcher):
    """Run `template`, Jinja2 text that gives bash, with `{{ command }}` where the command goes."""

    template: str
    _: KW_ONLY
    variables: Mapping[str, object] | None = None

    template_fields: ClassVar[tuple[str, ...]] = ("variables",)

    def words(self) -> list[str]:
        stand_in = secrets.token_hex(8)
        if stand_in not in self.around(stand_in):
            raise InvalidJob(f"{label(self, 'template')} never runs the command. Add {{{{ command }}}}.")
        return []

    def around(self, command: str) -> str:
        """`command` and the result are shell text."""
        field, text = label(self, "template"), self._text()
        try:
            names = jinja2.meta.find_undeclared_variables(_environment().parse(text))
            of_the_job = {name: shell_word(job_var(name)) for name in names if _is_of_the_job(name)}
            return _environment().from_string(text).render(of_the_job | self._values(), command=command)
        except jinja2.UndefinedError as error:
            raise InvalidJob(
                f"{field}: {error}. Airflow does not render this text, so pass its values in variables=."
            ) from error
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise InvalidJob(f"{field} cannot be rendered: {error}. Correct its Jinja2.") from error

    def _text(self) -> str:
        text = parse_text(label(self, "template"), self.template)
        if names := marked_names(text):
            raise InvalidJob(f"{label(self, 'template')} cannot hold job_var(). Write {{{{ {names[0]} }}}}.")
        return text

    def _values(self) -> dict[str, object]:
        field = label(self, "variables")
        given = {} if is_blank(self.variables) else parse_mapping(field, self.variables)
        for name in map(str, given):
            if name == "command" or _is_of_the_job(name) or not VARIABLE_NAME.fullmatch(name):
                raise InvalidJob(f"{field} cannot have the name {name!r}. Use a plain name of your own.")
        return {str(name): _quoted(f"{field}[{name!r}]", value) for name, value in given.items()}


def _is_of_the_job(name: str) -> bool:
    return name in JOB_VARIABLES or bool(_OF_A_MEMBER.fullmatch(name))


def _quoted(field: str, value: object) -> object:
    """Numbers and switches stay as they are, for `{% if %}`. No text can become shell syntax."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [_quoted(field, item) for item in value]
    return shell_word(parse_text(field, value))


@cache
def _environment() -> jinja2.Environment:
    # Jinja's own comment marker is how bash asks for a length.
    return jinja2.sandbox.SandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        comment_start_string="<#",
        comment_end_string="#>",
        finalize=lambda value: " ".join(map(str, value)) if isinstance(value, list) else value,
    )
