"""Jobs that must reach some point before another starts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.identity import JobRef, parse_job

KINDS = ("afterok", "afterany", "afternotok", "after", "aftercorr", "afterburstbuffer")
MAX_DEPENDENCIES = 1000


@dataclass(frozen=True)
class Dependency:
    job: JobRef
    # If it has none, that of the job's `dependency_type`.
    kind: str | None = None


def parse_kind(field: str, value: object) -> str:
    kind = re.sub(r"[\s_-]", "", str(value).lower())
    if kind not in KINDS:
        raise InvalidJob(f"{field} must be one of {', '.join(KINDS)}, not {value!r}.")
    return kind


def parse_dependencies(field: str, value: object) -> tuple[Dependency, ...]:
    found = tuple(dict.fromkeys(_read(field, value)))
    if len(found) > MAX_DEPENDENCIES:
        raise InvalidJob(f"{field} names more than {MAX_DEPENDENCIES:,} jobs. Depend on an array.")
    return found


def _read(field: str, value: object) -> Iterator[Dependency]:
    if isinstance(value, Mapping):
        yield Dependency(parse_job(field, value))
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for item in value:
            yield from _read(field, item)
    else:
        yield from _from_text(field, str(value))


def _from_text(field: str, text: str) -> Iterator[Dependency]:
    """As Slurm spells them: "12,13" or "afterany:12:13"."""
    for part in filter(None, re.split(r"[,\s]+", text)):
        first, *others = part.split(":")
        kind = parse_kind(f"A type in {field}", first) if others and not first.isdigit() else None
        for job_id in others if kind else (first, *others):
            if "+" in job_id:
                raise InvalidJob(f"{field} holds {part!r}. Name whole jobs, with no '+' delay or component.")
            yield Dependency(parse_job(field, job_id), kind)
