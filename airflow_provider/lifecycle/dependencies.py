"""Before a submit, see which of the jobs that it depends on still matter."""

from dataclasses import replace

from airflow_provider.backends.base import Backend
from airflow_provider.job.dependencies import Dependency, is_met
from airflow_provider.job.errors import Throttled
from airflow_provider.job.spec import JobSpec


def with_open_dependencies(backend: Backend, spec: JobSpec) -> JobSpec:
    """A scheduler forgets a job within minutes, and then refuses or ignores its id. So we judge those."""
    wanted = [Dependency(each.job, each.kind or spec.dependency_type) for each in spec.depends_on_jobs]
    statuses = backend.poll({each.job for each in wanted}) if wanted else {}
    still_open = tuple(each for each in wanted if not is_met(each, statuses[each.job]))
    if still_open and not backend.queues_dependencies:
        raise Throttled(f"It depends on job {still_open[0].job.job_id} ({still_open[0].kind}).")
    return replace(spec, depends_on_jobs=still_open)
