"""Before a submit, see which of the jobs that it depends on still matter."""

from dataclasses import replace

from airflow_provider.backends.base import Backend
from airflow_provider.job.dependencies import Dependency, is_met
from airflow_provider.job.errors import Throttled
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.status import State


def with_open_dependencies(backend: Backend, spec: JobSpec, waited: float) -> JobSpec:
    """A scheduler forgets a job within minutes, and then refuses or ignores its id. So we judge those."""
    wanted = [Dependency(each.job, each.kind or spec.dependency_type) for each in spec.depends_on_jobs]
    statuses = backend.poll({each.job for each in wanted}) if wanted else {}
    for job, status in statuses.items():
        # Accounting may be down or late.
        if status and status.state is State.LOST and waited < backend.lost_after.total_seconds():
            raise Throttled(f"It depends on job {job.job_id}, of which there is no trace yet.")
    still_open = tuple(each for each in wanted if not is_met(each, statuses[each.job]))
    if still_open and not backend.queues_dependencies:
        raise Throttled(f"It depends on job {still_open[0].job.job_id} ({still_open[0].kind}).")
    return replace(spec, depends_on_jobs=still_open)
