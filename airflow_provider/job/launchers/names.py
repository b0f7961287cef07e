"""Launchers by name, for a file or a command line."""

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers import FaultTolerant, Launcher, Mpi, RayCluster, Torchrun

NAMED_LAUNCHERS = {
    "torchrun": Torchrun(),
    "mpi": Mpi(),
    "ray": RayCluster(),
    "fault-tolerant": FaultTolerant(),
}


def launcher_named(field: str, name: str) -> Launcher:
    if (launcher := NAMED_LAUNCHERS.get(name.strip().lower().replace("_", "-"))) is None:
        raise InvalidJob(f"{field} is {name!r}. It must be one of {', '.join(NAMED_LAUNCHERS)}.")
    return launcher
