"""A group's other workloads. The first speaks for the group, unless one of these dies without a word."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from airflow_provider.backends.cloud import names
from airflow_provider.backends.cloud.library import Library
from airflow_provider.backends.cloud.platform import Phase, Platform, Workload
from airflow_provider.job.status import JobStatus, State

_QUOTED_BYTES = 300


@dataclass(frozen=True)
class Siblings:
    platform: Platform
    library: Library
    workloads: Sequence[Workload]

    @property
    def broken(self) -> Workload | None:
        return next((each for each in self.workloads if each.phase is Phase.FAILED), None)

    def correct(self, status: JobStatus, first: Workload) -> JobStatus:
        """Also stops whatever the group's end has left behind. The group is live until that is gone."""
        if not names.is_group(first.name):
            return status
        if status.state.is_live:
            return self._while_live(status, first)
        if live := [each for each in self.workloads if each.phase.is_live]:
            for each in live:
                self.platform.stop(each)
            return replace(status, state=State.RUNNING, reason="", exit_code=None)
        if first.phase is Phase.FAILED and not self.library.entry(first).story.record.has_ended:
            return replace(status, failed_site=0)
        is_unexplained = status.state is State.NODE_FAILED or (
            first.phase is Phase.STOPPED and status.state is State.CANCELLED and not status.cancellation
        )
        return self._blame(status, self.broken) if self.broken and is_unexplained else status

    def _while_live(self, status: JobStatus, first: Workload) -> JobStatus:
        if self.broken and first.phase.is_live:
            entry = self.library.entry(first)
            entry.catch_up(self.platform, first)
            # With an event in its record, the first workload is ending the group by itself.
            if not entry.story.record.events:
                self.platform.stop(first)
        waiting = next((each for each in self.workloads if each.phase is Phase.WAITING), None)
        if waiting and status.state is State.RUNNING:
            return replace(
                status, state=State.PENDING, attempt=None, reason=f"{waiting.name}: {waiting.message}"
            )
        return status

    def _blame(self, status: JobStatus, broken: Workload) -> JobStatus:
        entry = self.library.entry(broken)
        entry.catch_up(self.platform, broken)
        if entry.story.why_it_left == "alone":
            reason = "its workload did not start within start_timeout"
            return replace(status, state=State.FAILED, reason=reason, failed_site=0)
        cause = self.platform.explain(broken)
        printed = " ".join(entry.story.part().last_output(_QUOTED_BYTES).decode(errors="replace").split())
        details = "; ".join(filter(None, [cause.reason, printed]))
        is_lost = status.state is State.NODE_FAILED or entry.story.why_it_left == "interrupted"
        return replace(
            status,
            state=cause.state or (State.NODE_FAILED if is_lost else State.FAILED),
            reason=f"the workload {broken.name} failed{f' ({details})' if details else ''}",
            failed_site=names.site_of(broken.name),
        )
