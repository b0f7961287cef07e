"""From a task's arguments to a JobSpec: one reader for each argument."""

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from airflow_provider.job.configs import parse_configs
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.flags import parse_flags
from airflow_provider.job.launchers import Launcher
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.values import (
    is_blank,
    parse_bool,
    parse_count,
    parse_duration,
    parse_line,
    parse_mapping,
    parse_size,
    parse_text,
)
from airflow_provider.job.variables import JOB_VARIABLES, VARIABLE_NAME, disarmed, without_markers

# Linux refuses to start a process with a longer argument or variable.
MAX_WORD_BYTES = 128 * 1024 - 1
STOP_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
_SIGNAL_NUMBERS = {"1": "HUP", "2": "INT", "3": "QUIT", "10": "USR1", "12": "USR2", "15": "TERM"}
_READ_ONLY_IN_BASH = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")


def build_spec(arguments: Mapping[str, object]) -> JobSpec:
    return JobSpec(**read_arguments(arguments))


def read_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: READERS[name](name, value)
        for name, value in arguments.items()
        if name == "command" or not is_blank(value)
    }


def parse_word(field: str, value: object) -> str:
    text = parse_text(field, value)
    try:
        size = len(text.encode(errors="surrogateescape"))
    except UnicodeEncodeError as error:
        raise InvalidJob(f"{field} is not valid text: {error.reason}.") from None
    if size + len(field) > MAX_WORD_BYTES:
        raise InvalidJob(f"{field} is longer than the 128 KB that Linux allows. Put it in a file.")
    return text


def _command(field: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple) and value and value[0] != "":
        return tuple(parse_word(f"{field}[{index}]", word) for index, word in enumerate(value))
    if isinstance(value, str) and value.strip():
        return disarmed(_shell_lines(field, value))
    raise InvalidJob(f"{field} must be shell text or a list of words, and not empty. It is {value!r}.")


def _shell_lines(field: str, value: object) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    return without_markers(field, "\n".join(parse_text(field, line) for line in lines))


def _setup(field: str, value: object) -> str:
    return _shell_lines(field, value).replace("\r\n", "\n")


def _launcher(field: str, value: object) -> Launcher:
    if not isinstance(value, Launcher):
        raise InvalidJob(f"{field} must be a launcher such as Torchrun(), not {value!r}.")
    value.words()
    value.processes_per_node(None)
    return value


def _variables(field: str, value: object) -> Mapping[str, str]:
    return {
        _variable_name(field, name): parse_word(f"{field}[{name!r}]", text)
        for name, text in parse_mapping(field, value).items()
    }


def _variable_name(field: str, name: object) -> str:
    if not isinstance(name, str) or not VARIABLE_NAME.fullmatch(name):
        raise InvalidJob(
            f"{field} has the name {name!r}. Use letters, digits and underscores, and no digit first."
        )
    if name in JOB_VARIABLES or name in _READ_ONLY_IN_BASH:
        raise InvalidJob(f"{field} cannot set {name}, which the job sets itself. Use another name.")
    return name


def _signal(field: str, value: object) -> str:
    word = str(value).strip().upper().removeprefix("SIG")
    name = _SIGNAL_NUMBERS.get(word, word)
    if name not in STOP_SIGNALS:
        raise InvalidJob(f"{field} must be one of {', '.join(STOP_SIGNALS)}, not {value!r}.")
    return name


def parse_duration_with_unit(field: str, value: object) -> timedelta:
    # Airflow's time-outs count seconds and Slurm's count minutes, so either guess would hurt someone.
    if re.fullmatch(r"[0-9.]+", text := str(value).strip()):
        raise InvalidJob(f"{field}={value!r} needs a unit: write '{text}s' or '{text}m', or a timedelta.")
    return parse_duration(field, value)


def _name(field: str, value: object) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    return ",".join(parse_line(field, item).strip() for item in items)


READERS: Mapping[str, Callable[[str, object], object]] = {
    "command": _command,
    "launcher": _launcher,
    "nodes": parse_count,
    "gpus_per_node": partial(parse_count, minimum=0),
    "tasks_per_node": parse_count,
    "cpus_per_task": parse_count,
    "memory": parse_size,
    "time_limit": parse_duration,
    "env": _variables,
    "secrets": _variables,
    "configs": parse_configs,
    "setup": _setup,
    "host_setup": _setup,
    "checkpoint_dir": parse_line,
    "copy_code": parse_bool,
    "max_resumes": partial(parse_count, minimum=0),
    "stop_signal": _signal,
    "stop_grace": parse_duration_with_unit,
    "stall_timeout": parse_duration_with_unit,
    "pending_timeout": parse_duration_with_unit,
    "account": _name,
    "partition": _name,
    "qos": _name,
    "job_name_prefix": parse_line,
    "sbatch": parse_flags,
    "srun": parse_flags,
}
