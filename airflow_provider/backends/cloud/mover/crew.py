"""The movers of one upload, as the platform lists them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from airflow_provider.backends.cloud.platform import Phase, Platform, Workload
from airflow_provider.job.identity import JobRef
from airflow_provider.job.status import JobStatus, State

_NAME = re.compile(r"(?P<upload>.+)-[0-9]+of(?P<count>[0-9]+)")


def mover_name(upload: str, part: int, count: int) -> str:
    """The count shows whether a worker died before it had made them all. This is a stored format."""
    return f"{upload}-{part}of{count}"


def upload_of(mover: Workload) -> str | None:
    match = _NAME.fullmatch(mover.name)
    return match["upload"] if match else None


@dataclass(frozen=True)
class Crew:
    movers: Sequence[Workload]

    @property
    def is_complete(self) -> bool:
        names = {mover.name for mover in self.movers if mover.phase is not Phase.STOPPED}
        return any(int(match["count"]) == len(names) for name in names if (match := _NAME.fullmatch(name)))

    @property
    def live(self) -> Sequence[Workload]:
        return [mover for mover in self.movers if mover.phase.is_live]

    def having(self, *phases: Phase) -> Sequence[Workload]:
        return [mover for mover in self.movers if mover.phase in phases]

    def status(self, upload: JobRef) -> JobStatus | None:
        if not self.movers:
            return JobStatus(State.CANCELLED, upload.job_id) if upload.job_id else None
        job_id = upload.job_id or self.movers[-1].id
        if self.live:
            why = next((f": {mover.message}" for mover in self.live if mover.message), "")
            return JobStatus(State.PENDING, job_id, f"{len(self.live)} data mover(s) to go{why}")
        if self.having(Phase.FAILED):
            return JobStatus(State.FAILED, job_id)
        return JobStatus(State.SUCCEEDED if self.is_complete else State.CANCELLED, job_id)


def find_crews(platform: Platform, uploads: Collection[JobRef]) -> Mapping[JobRef, Crew]:
    prefix = os.path.commonprefix([upload.name for upload in uploads])  # noqa: RUF071 - these are not paths
    listed = platform.list(prefix) if uploads else ()
    return {upload: _crew(platform, upload, listed) for upload in uploads}


def _crew(platform: Platform, upload: JobRef, listed: Sequence[Workload]) -> Crew:
    movers = [mover for mover in listed if upload_of(mover) == upload.name]
    if upload.job_id and upload.job_id not in (mover.id for mover in movers):
        movers += filter(None, [platform.get(upload.job_id)])
    return Crew(movers)
