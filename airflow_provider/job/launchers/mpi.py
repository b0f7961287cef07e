"""MPI: each task of the job is a rank."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePosixPath
from typing import ClassVar

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.launchers.base import Launcher, Place
from airflow_provider.job.launchers.fields import label, text_of, words_of


@dataclass(frozen=True)
class Mpi(Launcher):
    """Run `command` as the ranks of one MPI job: with `srun --mpi=` on Slurm, and `mpirun` locally."""

    plugin: str = "pmix"
    _: KW_ONLY
    mpirun_args: Sequence[str] = ()

    template_fields: ClassVar[tuple[str, ...]] = ("plugin", "mpirun_args")

    @property
    def srun_plugin(self) -> str:
        return text_of(self, "plugin") or Mpi.plugin

    @property
    def mpirun_words(self) -> list[str]:
        return words_of(self, "mpirun_args")

    def words(self) -> list[str]:
        if not re.fullmatch(r"\w+", self.srun_plugin):
            raise InvalidJob(
                f"{label(self, 'plugin')} must be a name that `srun --mpi=list` prints, such as 'pmix', "
                f"not {self.plugin!r}."
            )
        words_of(self, "mpirun_args")
        return []

    def check_command(self, command: str | Sequence[str]) -> None:
        first = command.split()[0] if isinstance(command, str) else command[0]
        if PurePosixPath(first).name in ("mpirun", "mpiexec", "srun"):
            raise InvalidJob(f"With Mpi, command is what each rank runs. Drop {first!r} and its options.")

    def check_place(self, place: Place) -> None:
        if place == "cloud":
            raise InvalidJob(
                "Mpi cannot run on a cloud, where nothing can start a rank in another pod. "
                "Use Torchrun, or on one node drop the launcher and start command with mpirun."
            )
