"""What every launcher is, a user's own too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_count, parse_text

Place = Literal["slurm", "local", "cloud"]


class Launcher(ABC):
    """Subclass it as a frozen dataclass. Airflow renders its `template_fields` into a copy."""

    template_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def words(self) -> list[str]:
        """What stands before the command. Raises InvalidJob for a bad field."""

    def processes_per_node(self, gpus_per_node: int | None) -> int | None:
        """How many it starts, if it runs once on each node. With None, it runs once in each task."""
        return None

    def check_command(self, command: str | Sequence[str]) -> None:  # noqa: B027 - most start any
        """Raise InvalidJob for a command that this launcher cannot start."""

    def check_place(self, place: Place) -> None:  # noqa: B027 - most work anywhere
        """Raise InvalidJob, with the reason, if it cannot work there."""


def parse_launcher(field: str, value: object) -> Launcher:
    if not isinstance(value, Launcher):
        raise InvalidJob(f"{field} must be a launcher such as Torchrun(), not {value!r}.")
    name = type(value).__name__
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    if not is_frozen:
        raise InvalidJob(
            f"{field} is a {name}, whose fields must tell a retry whether the job has changed. "
            "Put @dataclass(frozen=True) on the class."
        )
    words: object = value.words()
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InvalidJob(f"{name}.words() must return a list of strings, not {words!r}.")
    for word in words:
        parse_text(f"{name}.words()", word)
    if (count := value.processes_per_node(None)) is not None:
        parse_count(f"{name}.processes_per_node()", count)
    return value
