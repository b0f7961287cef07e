"""Workload names: at most 36 of a-z, 0-9 and "-", which both clouds accept. This is a stored format.

    gj 4f0c - train3 - 0k2v9x1q - mk3z8q1a 7fd
    kind, deployment, label, task instance, time, chance

So one prefix lists a deployment's jobs, a longer one a task instance's, and these sort by age.
A group's workloads have one more character at the end: their index. The first has the run's name.
"""

import hashlib
import re
import secrets
import string
import time

from airflow_provider.job.identity import Owner

JOB, MOVER = "gj", "gm"
_TOKEN_LENGTH = 11
_DIGITS = string.digits + string.ascii_lowercase


def job_name(owner: Owner, is_group: bool = False) -> str:
    index = str(owner.map_index) if owner.map_index >= 0 else ""
    # A group's task is always named "job".
    path, length = (owner.task_id.removesuffix(".job"), 7) if is_group else (owner.task_id, 8)
    task = re.sub(r"[^a-z0-9]", "", path.rpartition(".")[2].lower())
    label = (task[: max(0, length - len(index))] + index)[:length] or "job"
    return f"{_start(JOB, owner)}-{label}-{_base36(int(owner.key, 16), 8)}-{_token()}{'0' * is_group}"


def is_group(name: str) -> bool:
    return name.startswith(JOB) and len(name.rpartition("-")[2]) == _TOKEN_LENGTH + 1


def stem(name: str) -> str:
    """What the names of all of a run's workloads start with."""
    return name[:-1] if is_group(name) else name


def site_name(name: str, site: int) -> str:
    return stem(name) + _DIGITS[site] if is_group(name) else name


def site_of(name: str) -> int:
    return _DIGITS.index(name[-1])


def run_name(name: str) -> str:
    return site_name(name, 0)


def upload_name(owner: Owner) -> str:
    """Its movers add a suffix such as "-2of3"."""
    return f"{_start(MOVER, owner)}-{_base36(int(owner.key, 16), 8)}-{_token()}"


def task_prefix(name: str) -> str:
    return name[: name.rindex("-") + 1]


def _start(kind: str, owner: Owner) -> str:
    return kind + hashlib.sha256(owner.deployment.encode()).hexdigest()[:4]


def _token() -> str:
    return _base36(time.time_ns() // 1_000_000, 8) + _base36(secrets.randbits(32), 3)


def _base36(number: int, length: int) -> str:
    return "".join(_DIGITS[number // 36**place % 36] for place in reversed(range(length)))
