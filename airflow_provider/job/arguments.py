"""From a task's arguments to a JobSpec: one reader for each argument."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from airflow_provider.job.array import parse_array
from airflow_provider.job.configs import parse_configs
from airflow_provider.job.dependencies import parse_dependencies, parse_kind
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.flags import parse_flags
from airflow_provider.job.json_objects import parse_json_object
from airflow_provider.job.launchers.base import parse_launcher
from airflow_provider.job.mounts import parse_mounts
from airflow_provider.job.outputs import parse_log_file, parse_patterns
from airflow_provider.job.platform_secret import PlatformSecret, parse_platform_secret
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.values import (
    is_blank,
    parse_bool,
    parse_count,
    parse_duration,
    parse_duration_with_unit,
    parse_mapping,
    parse_size,
    parse_text,
)
from airflow_provider.job.variables import (
    JOB_VARIABLES,
    VARIABLE_NAME,
    parse_path,
    parse_plain_line,
    without_markers,
)
from airflow_provider.job.words import Words

# Linux refuses to start a process with a longer argument or variable.
MAX_WORD_BYTES = 128 * 1024 - 1
STOP_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
_SIGNAL_NUMBERS = {"1": "HUP", "2": "INT", "3": "QUIT", "10": "USR1", "12": "USR2", "15": "TERM"}
# Bash refuses a value for these, replaces it, or evaluates it as arithmetic.
_KEPT_BY_BASH = re.compile(
    r"_|BASH(OPTS|PID)|BASH_(LINENO|SOURCE|VERSINFO)|DIRSTACK|E?UID|EPOCH(REALTIME|SECONDS)|FUNCNAME"
    r"|GROUPS|HISTCMD|LINENO|OPTIND|PIPESTATUS|PPID|S?RANDOM|SECONDS|SHELLOPTS|SHLVL"
)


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
    if len(text.encode(errors="surrogateescape")) + len(field) > MAX_WORD_BYTES:
        raise InvalidJob(f"{field} is longer than the 128 KB that Linux allows. Put it in a file.")
    return text


def _command(field: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple) and value and value[0] != "":
        if isinstance(value[0], Words):
            raise InvalidJob(
                f"{field} starts with Words, whose text would choose the program. Name it first."
            )
        return tuple(word for index, item in enumerate(value) for word in _words(f"{field}[{index}]", item))
    if isinstance(value, str) and value.strip():
        return _shell_lines(field, value)
    raise InvalidJob(f"{field} must be shell text or a list of words, and not empty. It is {value!r}.")


def _words(field: str, item: object) -> list[str]:
    return [parse_word(field, word) for word in (item.split(field) if isinstance(item, Words) else [item])]


def _shell_lines(field: str, value: object) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    return without_markers(field, "\n".join(parse_text(field, line) for line in lines))


def _setup(field: str, value: object) -> str:
    return _shell_lines(field, value).replace("\r\n", "\n")


def _env(field: str, value: object) -> Mapping[str, str]:
    """None, which native rendering makes of an empty form field, leaves a variable unset."""
    named = {_variable_name(field, name): text for name, text in parse_mapping(field, value).items()}
    return {name: parse_word(f"{field}[{name!r}]", text) for name, text in named.items() if text is not None}


def _secrets(field: str, value: object) -> Mapping[str, str | PlatformSecret]:
    return {
        _variable_name(field, name): _secret_key(f"{field}[{name!r}]", key)
        for name, key in parse_mapping(field, value).items()
    }


def _secret_key(field: str, value: object) -> str | PlatformSecret:
    if isinstance(value, Mapping):
        return parse_platform_secret(field, value)
    key = without_markers(field, parse_text(field, value)).strip()
    if not key or "\n" in key:
        # It is not quoted: someone may have put the secret itself there.
        raise InvalidJob(f"{field} must be the key of an Airflow Variable, on one line.")
    return key


def _variable_name(field: str, name: object) -> str:
    if not isinstance(name, str) or not VARIABLE_NAME.fullmatch(name):
        raise InvalidJob(
            f"{field} has the name {name!r}. Use letters, digits and underscores, and no digit first."
        )
    if name in JOB_VARIABLES or _KEPT_BY_BASH.fullmatch(name):
        setter = "the job" if name in JOB_VARIABLES else "bash"
        raise InvalidJob(f"{field} cannot set {name}, which {setter} sets itself. Use another name.")
    return name


def _signal(field: str, value: object) -> str:
    word = str(value).strip().upper().removeprefix("SIG")
    name = _SIGNAL_NUMBERS.get(word, word)
    if name not in STOP_SIGNALS:
        raise InvalidJob(f"{field} must be one of {', '.join(STOP_SIGNALS)}, not {value!r}.")
    return name


def _trimmed_line(field: str, value: object) -> str:
    """A form or a file leaves spaces and a line end around a name."""
    return parse_plain_line(field, parse_text(field, value).strip())


def parse_names(field: str, value: object) -> str | None:
    items = value if isinstance(value, list | tuple) else [value]
    names = [name.strip() for item in items for name in _trimmed_line(field, item).split(",")]
    return ",".join(filter(None, names)) or None


READERS: Mapping[str, Callable[[str, object], object]] = {
    "command": _command,
    "launcher": parse_launcher,
    "nodes": parse_count,
    "gpus_per_node": partial(parse_count, minimum=0),
    "tasks_per_node": parse_count,
    "cpus_per_task": parse_count,
    "memory": parse_size,
    "time_limit": parse_duration,
    "env": _env,
    "secrets": _secrets,
    "configs": parse_configs,
    "setup": _setup,
    "host_setup": _setup,
    "checkpoint_dir": parse_path,
    "code_dir": parse_path,
    "copy_code": parse_bool,
    "max_resumes": partial(parse_count, minimum=0),
    "stop_signal": _signal,
    "stop_grace": parse_duration_with_unit,
    "stall_timeout": parse_duration_with_unit,
    "pending_timeout": parse_duration_with_unit,
    "start_timeout": parse_duration_with_unit,
    "account": parse_names,
    "partition": parse_names,
    "qos": parse_names,
    "job_name_prefix": _trimmed_line,
    "sbatch": parse_flags,
    "srun": parse_flags,
    "image": _trimmed_line,
    "mounts": parse_mounts,
    "container_runtime": _trimmed_line,
    "measure_gpus": parse_bool,
    "array": parse_array,
    "max_running": parse_count,
    "max_failed": partial(parse_count, minimum=0),
    "depends_on_jobs": parse_dependencies,
    "dependency_type": parse_kind,
    "log_file": parse_log_file,
    "stderr_file": parse_log_file,
    "fetch": parse_patterns,
    "fetch_to": _trimmed_line,
    "custom_spec": parse_json_object,
    # DGX Cloud
    "project": _trimmed_line,
    "distributed_framework": _trimmed_line,
    "node_pools": parse_names,
    # Lepton
    "node_group": _trimmed_line,
    "resource_shape": _trimmed_line,
    "node_reservation": _trimmed_line,
    "image_pull_secrets": parse_names,
    "shared_memory_size": parse_size,
}
