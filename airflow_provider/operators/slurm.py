"""Run a job on Slurm."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider.operators.base import BaseJobOperator


class SlurmArguments(BaseJobOperator):
    """What Slurm adds to the shared arguments."""

    template_fields: Sequence[str] = (
        *BaseJobOperator.template_fields,
        "account",
        "partition",
        "qos",
        "job_name_prefix",
        "sbatch",
        "srun",
    )

    def __init__(
        self,
        *,
        account: str | None = None,
        partition: str | Sequence[str] | None = None,
        qos: str | None = None,
        job_name_prefix: str | None = None,
        sbatch: Mapping[str, Any] | None = None,
        srun: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.account = account
        self.partition = partition
        self.qos = qos
        self.job_name_prefix = job_name_prefix
        self.sbatch = sbatch
        self.srun = srun
        self._check_early()


class SlurmJobOperator(SlurmArguments):
    """Runs a job on the Slurm cluster of a `slurm` or `ssh` connection."""

    required_conn_type = "slurm"
    trigger_path = "airflow_provider.triggers.slurm.SlurmJobTrigger"
    default_conn_id = "slurm_default"
