"""From a job to its `sbatch` and `srun` flags."""

import math
import re
from dataclasses import replace
from datetime import timedelta
from pathlib import PurePosixPath

from airflow_provider.backends.slurm.settings import SlurmSettings
from airflow_provider.job.flags import Flags, flag_words
from airflow_provider.job.launchers import Mpi, Nsight, RayCluster
from airflow_provider.job.member import Member
from airflow_provider.job.sites import Site
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.values import MEGABYTE

_SRUN_WAIT_SECONDS = 60
_SETS_TASK_COUNT = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-socket", "ntasks-per-core")
_SETS_NODE_COUNT = (*_SETS_TASK_COUNT, "nodelist", "nodefile", "gpus")
_MEMORY = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
_GPUS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK", "SBATCH_GPUS_PER_SOCKET")
# sbatch lets its environment overrule the script. These do so although they are not named after the flag.
_OTHER_VARIABLES = {
    "array": ("SBATCH_ARRAY_INX",),
    "bb": ("SBATCH_BURST_BUFFER",),
    "cpu-freq": ("SBATCH_CPU_FREQ_REQ",),
    "cpus-per-task": ("SBATCH_CPUS_PER_GPU",),
    "gres": _GPUS,
    "hint": ("SLURM_HINT",),
    "no-requeue": ("SBATCH_REQUEUE",),
    "requeue": ("SBATCH_NO_REQUEUE",),
    "segment": ("SBATCH_SEGMENT_SIZE",),
    "switches": ("SBATCH_REQ_SWITCH", "SBATCH_WAIT4SWITCH"),
    "time": ("SBATCH_TIMELIMIT",),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), (*_GPUS, "SBATCH_GRES")),
}


def settled(spec: JobSpec, settings: SlurmSettings) -> JobSpec:
    """The job with the connection's defaults in it, so that a rerun through another connection keeps them."""
    if spec.members:
        members = (
            each if each.host else replace(each, spec=settled(each.spec, settings)) for each in spec.members
        )
        return replace(spec, members=tuple(members))
    open_names = (name for name in ("account", "partition", "qos") if name not in spec.sbatch)
    return replace(spec, **{name: getattr(spec, name) or getattr(settings, name) for name in open_names})


def sbatch_flags(spec: JobSpec, settings: SlurmSettings, run_dir: str) -> Flags:
    counts_tasks = any(spec.sbatch.get(flag) for flag in _SETS_TASK_COUNT)
    counts_nodes = any(spec.sbatch.get(flag) for flag in _SETS_NODE_COUNT)
    ours = {
        "open-mode": "append",
        "account": spec.account or settings.account,
        "partition": spec.partition or settings.partition,
        "qos": spec.qos or settings.qos,
        "nodes": spec.nodes or (None if counts_nodes else 1),
        "ntasks-per-node": spec.tasks_per_node or (None if counts_tasks else 1),
        "gpus-per-node": spec.gpus_per_node or None,
        "cpus-per-task": spec.cpus_per_task,
        "mem": None if spec.memory is None else f"{megabytes(spec.memory)}M",
        "time": spec.time_limit and _minutes(spec.time_limit),
    }
    flags: dict[str, str | bool] = {name: str(value) for name, value in ours.items() if value is not None}
    flags |= spec.sbatch
    if isinstance(signal := flags.get("signal"), str):
        # "B:" would signal only the batch shell, and that is ours, not the user's.
        flags["signal"] = re.sub(r"^(R?)B(R?):", r"\1\2:", signal, flags=re.IGNORECASE).removeprefix(":")
    name = _job_name(spec, PurePosixPath(run_dir).name)
    # These come first, where a bare flag that wants a value cannot take one of them for it.
    fixed = {"job-name": name, "chdir": run_dir, "output": "job.log", "error": "job.log"}
    return {**fixed, **flags, **fixed}


def srun_flags(spec: JobSpec) -> Flags:
    # After the stop signal, the rank that saves may outlast the others by the whole grace.
    wait = max(_SRUN_WAIT_SECONDS, spec.stop_warning.seconds if spec.stop_warning else 0)
    # One task may write its profile for minutes longer than the next, and Ray's workers end by themselves.
    if isinstance(spec.launcher, Nsight | RayCluster):
        wait = 0
    # From 22.05 on, srun does not inherit --cpus-per-task.
    cpus = spec.cpus_per_task or spec.sbatch.get("cpus-per-task")
    return {
        "wait": str(wait),
        "kill-on-bad-exit": "1",
        "export": "ALL",
        **({"cpus-per-task": str(cpus)} if cpus else {}),
        **({"ntasks-per-node": "1"} if spec.has_one_task_per_node else {}),
        **({"mpi": spec.starter.srun_plugin} if isinstance(spec.starter, Mpi) else {}),
        # Slurm holds back an unfinished line, so a progress bar would look like a stall.
        **({"unbuffered": True} if spec.stall_timeout else {}),
        **spec.srun,
    }


def step_flags(member: Member, site: Site, is_heterogeneous: bool) -> Flags:
    """A member that shares its nodes gets its CPUs and memory when the job knows what they have."""
    spec = member.spec
    flags: dict[str, str | bool] = {"job-name": member.name}
    if is_heterogeneous:
        flags["het-group"] = str(site.index)
    if site.guests:
        nodes, tasks = spec.nodes or 1, spec.tasks_per_node or 1
        flags |= {
            "exact": True,
            "nodes": str(nodes),
            "ntasks": str(nodes * tasks),
            "ntasks-per-node": str(tasks),
        }
        if site.host.spec.sbatch.get("gpus-per-node") is not False:
            flags |= _gpu_share(member, site)
    # A service's helper ranks may leave while it serves.
    return {**flags, **srun_flags(spec), **({"wait": "0"} if member.service else {}), **spec.srun}


def _gpu_share(member: Member, site: Site) -> Flags:
    if member.spec.gpus_per_node:
        return {"gpus-per-node": str(member.spec.gpus_per_node)}
    return {"gres": "none"} if member.host or site.request.gpus_per_node else {}


def megabytes(size: int) -> int:
    return math.ceil(size / MEGABYTE)


def directives(flags: Flags) -> list[str]:
    """sbatch splits these lines itself: it knows quotes, backslashes and comments, and no expansion."""
    return [re.sub(r"(?<==)(.*[^\w.,:/@+=-].*)", _quoted, word, count=1) for word in flag_words(flags)]


def overruling_variables(flags: Flags) -> list[str]:
    """The user's other SBATCH_ variables stay: sites use them for defaults such as the account."""
    names = [*flags, "array", "wait", "clusters"]
    namesakes = [f"SBATCH_{name.upper().replace('-', '_')}" for name in names]
    return sorted({*namesakes, *(variable for name in names for variable in _OTHER_VARIABLES.get(name, ()))})


def _quoted(value: re.Match[str]) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value[0]) + '"'


def _minutes(limit: timedelta) -> int:
    return math.ceil(limit / timedelta(minutes=1))


def _job_name(spec: JobSpec, run_name: str) -> str:
    """Whatever the user adds stands in front, so that the name still ends in the run's token."""
    chosen = spec.sbatch.get("job-name")
    return f"{spec.job_name_prefix}{f'{chosen}-' if isinstance(chosen, str) else ''}{run_name}"
