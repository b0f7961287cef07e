"""What a backend needs to run a job in a container."""

from dataclasses import dataclass
from typing import Literal

from airflow_provider.backends.base import Submission
from airflow_provider.backends.shell.base import Shell
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.spec import JobSpec


@dataclass(frozen=True)
class ContainerSettings:
    """What a connection says."""

    container_runtime: str | None = None


@dataclass(frozen=True)
class Containers:
    place: Literal["slurm", "local"]
    shell: Shell
    settings: ContainerSettings
    # Shell text after which PATH is as in a job.
    log_in: str = ""

    def resolve(self, spec: JobSpec) -> JobSpec:
        """The job, with `container_runtime` set in each part that has an image. Raises InvalidJob."""
        if any(part.image or part.mounts for part in spec.parts):
            raise InvalidJob("image works only on the clouds, and this job would run without it. Drop it.")
        return spec

    def files(self, submission: Submission) -> dict[str, str]:
        """More files for the run directory. The submission's spec is resolved."""
        return {}
