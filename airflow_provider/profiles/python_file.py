"""Take a named profile, or what a named factory returns, from a Python file."""

import inspect
import runpy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import SubprocessError

from airflow_provider.job.errors import InvalidJob
from airflow_provider.profiles.profile import Profile

DEFAULT_NAME = "profile"

_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    RuntimeError,
    SubprocessError,
    SyntaxError,
    SystemExit,
    TypeError,
    ValueError,
)


def read_python(path: Path, name: str) -> Profile:
    with _running(path):
        names = runpy.run_path(str(path))
    if name not in names:
        offered = [each for each, value in names.items() if _is_offered(value, path)]
        raise InvalidJob(
            f"{path} defines no {name!r}. Write {path.name}:NAME. It has: {', '.join(offered) or 'none'}."
        )
    value = names[name]
    if callable(value):
        with _running(path):
            value = value()
    if isinstance(value, Mapping):
        return Profile(**{str(key): item for key, item in value.items()})
    if not isinstance(value, Profile):
        raise InvalidJob(
            f"{path}:{name} must be a Profile, a dict, or a function that returns one, "
            f"not {type(value).__name__}."
        )
    return value


@contextmanager
def _running(path: Path) -> Iterator[None]:
    try:
        yield
    except _MISTAKES as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise InvalidJob(f"The profile {path} failed{where}: {type(error).__name__}: {error}") from error


def _is_offered(value: object, path: Path) -> bool:
    return isinstance(value, Profile) or (inspect.isfunction(value) and inspect.getfile(value) == str(path))
