"""Launchers by name, for a file or a command line."""

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers import FaultTolerant, Launcher, Mpi, RayCluster, Torchrun

_NAMED = {"torchrun": Torchrun(), "mpi": Mpi(), "ray": RayCluster(), "fault-tolerant": FaultTolerant()}


def launcher_named(field: str, name: str) -> Launcher:
    if (launcher := _NAMED.get(name.strip().lower().replace("_", "-"))) is None:
        raise InvalidJob(f"{field} is {name!r}. It must be one of {', '.join(_NAMED)}.")
    return launcher
