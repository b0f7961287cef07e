"""What a connection says about containers."""

from dataclasses import dataclass
from pathlib import PurePosixPath


@dataclass(frozen=True)
class ContainerSettings:
    container_runtime: str | None = None
    docker_command: tuple[str, ...] = ()
    docker_options: tuple[str, ...] = ()

    @property
    def default_runtime(self) -> str | None:
        return self.container_runtime or self._commanded_runtime

    def command(self, runtime: str) -> tuple[str, ...]:
        return self.docker_command if runtime == self._commanded_runtime else (runtime,)

    @property
    def _commanded_runtime(self) -> str | None:
        if not self.docker_command:
            return None
        if self.container_runtime in ("docker", "podman"):
            return self.container_runtime
        is_podman = any(PurePosixPath(word).name.startswith("podman") for word in self.docker_command)
        return "podman" if is_podman else "docker"
