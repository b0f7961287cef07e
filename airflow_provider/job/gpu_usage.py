"""What a job's GPUs did, from the notes in its record."""

import re
from collections.abc import Sequence

from airflow_provider.job.record import Fields, Record

_UNITS = {"memory": "mib", "utilization": "percent"}


def gpu_usage(record: Record) -> dict[str, float] | None:
    """The peak of any one GPU, and the mean of all samples, in the last attempt."""
    notes = record.attempts[-1].notes if record.attempts else {}
    tasks = [fields for kind, fields in notes.items() if kind.startswith("gpus.")]
    return {name: value for measure in _UNITS for name, value in _summary(measure, tasks).items()} or None


def _summary(measure: str, tasks: Sequence[Fields]) -> dict[str, float]:
    """A task writes `memory=COUNT,SUM,PEAK`."""
    matches = (re.fullmatch(",".join(["([0-9]{1,18})"] * 3), task.get(measure, "")) for task in tasks)
    rows = [[int(number) for number in match.groups()] for match in matches if match]
    if not (count := sum(row[0] for row in rows)):
        return {}
    return {
        f"{measure}_peak_{_UNITS[measure]}": max(row[2] for row in rows),
        f"{measure}_mean_{_UNITS[measure]}": round(sum(row[1] for row in rows) / count, 1),
    }
