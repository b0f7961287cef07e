"""When each job waited and ran, on one axis of time."""

from collections.abc import Iterator
from dataclasses import dataclass

from airflow_provider.ui.records import ShownJob

_THINNEST_PERCENT = 0.4


@dataclass(frozen=True)
class Phase:
    kind: str
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    start: float
    end: float

    @classmethod
    def of(cls, jobs: list[ShownJob]) -> "Timeline":
        every = [phase for job in jobs for phase in phases(job)]
        start = min((phase.start for phase in every), default=jobs[0].job.submitted_at)
        return cls(start, max((phase.end for phase in every), default=start))

    def place(self, phase: Phase) -> tuple[float, float]:
        """Its left edge and its width, in percent. The shortest phase still shows."""
        scale = 100 / max(self.end - self.start, 1)
        width = max(phase.seconds * scale, _THINNEST_PERCENT)
        return round(min((phase.start - self.start) * scale, 100 - width), 2), round(width, 2)


def phases(shown: ShownJob) -> list[Phase]:
    return [phase for phase in _phases(shown) if phase.seconds > 0 or phase.kind == "running"]


def seconds_in(shown: ShownJob, kind: str) -> float:
    return sum(phase.seconds for phase in phases(shown) if phase.kind == kind)


def _phases(shown: ShownJob) -> Iterator[Phase]:
    """The cluster's clock may differ from Airflow's, so no phase may end before it starts."""
    status, since = shown.job.status, shown.job.submitted_at
    for span, following in zip(status.spans, (*status.spans[1:], None), strict=False):
        end = max(span.start, span.end or (following.start if following else shown.until))
        yield Phase("queued", since, span.start)
        yield Phase("running", span.start, end)
        since = end
    if not status.spans:
        yield Phase("running" if status.state == "running" else "queued", since, max(since, shown.until))
    elif status.state == "pending":
        yield Phase("queued", since, shown.until)
