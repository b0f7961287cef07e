"""One text that stands for any number of words in a list `command`."""

import shlex
from dataclasses import dataclass
from typing import ClassVar

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_text
from airflow_provider.job.variables import unseal, without_markers


@dataclass(frozen=True)
class Words:
    """Text, such as a form's field, that is split at spaces once rendered. Quotes group; nothing expands."""

    text: str

    template_fields: ClassVar[tuple[str, ...]] = ("text",)

    def split(self, field: str) -> list[str]:
        text = "" if self.text is None else without_markers(field, parse_text(field, self.text))
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise InvalidJob(
                f"{field} cannot be split into words: {text!r}. Close each quote, and end with no backslash."
            ) from error
        # With its quotes gone, a word may spell a job_var() that the text did not.
        return [unseal(word) for word in words]
