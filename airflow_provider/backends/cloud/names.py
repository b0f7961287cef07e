"""Workload names: at most 36 of a-z, 0-9 and "-", which both clouds accept. This is a stored format.

    gj 4f0c - train3 - 0k2v9x1q - mk3z8q1a 7fd
    kind, deployment, label, task instance, time, chance

So one prefix lists a deployment's jobs, a longer one a task instance's, and these sort by age.
"""

import hashlib
import re
import secrets
import string
import time

from airflow_provider.job.identity import Owner

JOB, MOVER = "gj", "gm"
_DIGITS = string.digits + string.ascii_lowercase


def job_name(owner: Owner) -> str:
    index = str(owner.map_index) if owner.map_index >= 0 else ""
    task = re.sub(r"[^a-z0-9]", "", owner.task_id.rpartition(".")[2].lower())
    label = (task[: max(0, 8 - len(index))] + index)[:8] or "job"
    return f"{_start(JOB, owner)}-{label}-{_base36(int(owner.key, 16), 8)}-{_token()}"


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
