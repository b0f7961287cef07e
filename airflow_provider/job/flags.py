"""Free-form `sbatch` and `srun` flags."""

import re
from collections.abc import Mapping

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_line, parse_mapping

# True is a bare flag. False switches off one that we or the connection would pass.
Flags = Mapping[str, str | bool]

_KEPT_LOG = "the job's output goes to job.log in its run directory, and from there to the task log"
_NO_JOB = "it would leave no job to watch"
_RESERVED_BY_BOTH = {
    "output": _KEPT_LOG,
    "error": _KEPT_LOG,
    "chdir": "the command runs in the code directory; use `cd` in setup",
    "clusters": "set `clusters` on the connection, so that the job is also watched there",
    "cluster": "set `clusters` on the connection, so that the job is also watched there",
    **dict.fromkeys(("test-only", "help", "usage", "version"), _NO_JOB),
}
_RESERVED = {
    "sbatch": {
        **_RESERVED_BY_BOTH,
        "array": "a task watches one job; map the task with .expand()",
        "wrap": "use command",
        "wait": "the task waits for the job already",
        "quiet": "it would hide the job's id",
        "uid": "the job must belong to the connection's user",
    },
    "srun": {**_RESERVED_BY_BOTH, "pty": _KEPT_LOG, "multi-prog": "use command"},
}


def parse_flags(field: str, value: object) -> Flags:
    flags: dict[str, str | bool] = {}
    for key, setting in parse_mapping(field, value).items():
        name = _flag_name(field, key)
        if name in flags:
            raise InvalidJob(f"{field} sets --{name} twice. Keep one.")
        if setting is not None:
            flags[name] = _flag_value(f"{field}[{key!r}]", setting)
    return flags


def _flag_name(field: str, key: object) -> str:
    name = str(key).strip().lstrip("-").replace("_", "-").lower()
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise InvalidJob(f"{field} has the key {key!r}. Use the flag's long name, such as 'cpus-per-task'.")
    if reason := _RESERVED[field].get(name):
        raise InvalidJob(f"{field} cannot set --{name}: {reason}.")
    return name


def _flag_value(field: str, setting: object) -> str | bool:
    if isinstance(setting, list | tuple):
        return ",".join(parse_line(field, item) for item in setting)
    # A template prints a boolean as one of these two words.
    if isinstance(setting, bool) or setting in ("True", "False"):
        return str(setting) == "True"
    return parse_line(field, setting) or False


def flag_words(flags: Flags) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in flags.items()
        if value is not False
    ]
