"""Fill the arguments of a group, and of its members, from a profile."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider.job.arguments import parse_names
from airflow_provider.job.group import GROUP_ONLY
from airflow_provider.job.group_plan import Role, host_of
from airflow_provider.job.sbatch_words import read_flag_words
from airflow_provider.job.values import MEGABYTE, parse_duration, parse_size
from airflow_provider.profiles import partitions
from airflow_provider.profiles.defaults import Defaults
from airflow_provider.profiles.layering import Arguments, given, layered
from airflow_provider.profiles.settings import Settings

Members = Mapping[str, Arguments]

_SANDBOX_CONTAINER = "sandbox"


def fill_group(
    defaults: Defaults, shared: Arguments, roles: Sequence[Role], members: Members, sandbox: str | None
) -> tuple[dict[str, Any], Members]:
    """`shared` has the general defaults already."""
    if not (settings := defaults.settings):
        return dict(shared), members
    host = next((host_of(role, roles) for role in roles if role.name == sandbox), None)
    filled, limits = {}, []
    for role in roles:
        own = dict(members[role.name])
        if (
            role.name == sandbox
            and not defaults.is_cloud
            and _SANDBOX_CONTAINER in settings.section("containers")
        ):
            own.setdefault("image", _SANDBOX_CONTAINER)
        if role.colocate:
            filled[role.name] = _guest(defaults, own)
        else:
            job = defaults.placed(_inherited(shared, own))
            limits += [parse_duration("time_limit", job["time_limit"])] if job.get("time_limit") else []
            job = _whole_nodes(defaults, settings, job) if role.name == host else job
            filled[role.name] = own | _changes(_inherited(shared, own), job, own)
        if role.name in (sandbox, host) and defaults.is_slurm:
            filled[role.name] = _with_sandbox_flags(settings, filled[role.name])
    # The job ends as a whole, so it must fit the strictest of its partitions.
    return {**shared, "time_limit": min(limits, default=None)}, filled


def _inherited(shared: Arguments, own: Arguments) -> dict[str, Any]:
    return layered({name: value for name, value in shared.items() if own.get(name, ...) is not None}, own)


def _changes(before: Arguments, after: Arguments, own: Arguments) -> dict[str, Any]:
    """A member's None drops the profile's default too."""
    return {
        name: after.get(name)
        for name in before.keys() | after.keys()
        if before.get(name) != after.get(name) and name not in GROUP_ONLY and own.get(name, ...) is not None
    }


def _guest(defaults: Defaults, own: Arguments) -> Arguments:
    """Unless it names a container, it has its host's."""
    return {**own, "image": defaults.contained(own)["image"]} if "image" in given(own) else own


def _whole_nodes(defaults: Defaults, settings: Settings, job: Arguments) -> dict[str, Any]:
    """A sandbox takes half of what its host has, which is by default all that the partition allows."""
    if not defaults.is_slurm:
        return dict(job)
    partition = parse_names("partition", job.get("partition") or defaults.connection.line("partition") or "")
    cpus, memory = partitions.ceilings(settings, partition)
    if memory and "memory" in job and not parse_size("memory", job["memory"]):
        job = {**job, "memory": None}
    whole = {
        "cpus_per_task": cpus and cpus // partitions.tasks_of(job),
        "memory": memory and memory // MEGABYTE,
    }
    return layered({name: value or None for name, value in whole.items()}, job)


def _with_sandbox_flags(settings: Settings, own: Arguments) -> Arguments:
    flags = read_flag_words(settings.label("extra_sandbox_args"), settings.words("extra_sandbox_args"))
    return {**own, "srun": layered({"srun": flags}, {"srun": own.get("srun")})["srun"]} if flags else own
