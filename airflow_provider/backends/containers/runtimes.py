"""The runtimes: where each works, what it runs, and how to tell that it is there."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from airflow_provider.backends.containers.image import Image, Kind
from airflow_provider.backends.containers.settings import ContainerSettings
from airflow_provider.job.errors import InvalidJob

Place = Literal["slurm", "local"]


@dataclass(frozen=True)
class Runtime:
    family: Literal["pyxis", "apptainer", "docker"]
    kinds: frozenset[Kind]


_APPTAINER = Runtime("apptainer", frozenset(Kind) - {Kind.ENROOT_URI, Kind.DOCKERFILE})
_DOCKER = Runtime("docker", frozenset({Kind.REGISTRY, Kind.DOCKERFILE}))
RUNTIMES: Mapping[str, Runtime] = {
    "pyxis": Runtime("pyxis", frozenset({Kind.REGISTRY, Kind.SQUASHFS, Kind.ENROOT_URI})),
    "apptainer": _APPTAINER,
    "singularity": _APPTAINER,
    "docker": _DOCKER,
    "podman": _DOCKER,
}
_BEST_FIRST: Mapping[Place, Sequence[str]] = {
    "slurm": ("pyxis", "apptainer", "singularity"),
    "local": ("docker", "podman"),
}


def candidates(place: Place, image: Image, chosen: str | None) -> list[str]:
    """The runtimes to look for, best first."""
    known = _BEST_FIRST[place]
    if chosen and chosen not in known:
        raise InvalidJob(f"container_runtime is {chosen!r}. Here it must be one of {', '.join(known)}.")
    able = [name for name in known if image.kind in RUNTIMES[name].kinds]
    if not able:
        raise InvalidJob(
            f"image {image.name} is {image.kind.value}, which cannot run here. Use an image in a registry."
        )
    if chosen and chosen not in able:
        raise InvalidJob(
            f"image {image.for_docker} is {image.kind.value}, which {chosen} cannot run. "
            f"Set container_runtime to {' or '.join(able)}, or use another image."
        )
    return [chosen] if chosen else able


def presence_test(name: str, settings: ContainerSettings) -> str:
    """Shell text that succeeds if the runtime is at hand, and otherwise prints why not."""
    if name == "pyxis":
        # An srun that cannot answer says nothing about Pyxis.
        return (
            "help=$(timeout 60 srun --help) || exit\n"
            "[[ $help == *--container-image* ]] || ! echo 'srun has no --container-image'"
        )
    command = settings.command(name)
    installed = f"{{ type -P -- {shlex.quote(command[0])} >/dev/null || ! echo 'not on PATH'; }}"
    if RUNTIMES[name].family == "apptainer":
        return installed
    return f"{installed} && timeout 60 {shlex.join(command)} info 2>&1 >/dev/null </dev/null"
