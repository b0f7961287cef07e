"""What the ready-made members ask of the others in their group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider.job.group import ONE_FOR_EACH_GPU
from airflow_provider.job.group_plan import Role, awaited_by
from airflow_provider.job.readiness import Port
from airflow_provider.job.values import is_blank
from airflow_provider.job.variables import job_var, member_variable

# How the NeMo-Skills sandbox image starts.
SANDBOX_COMMAND = "/start-with-nginx.sh"


def sandbox_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    half = {} if given.keys() & {"cpus_per_task", "memory"} else {"share": 0.5}
    return {"ready": Port(), "launcher": None, **half, **given}


@dataclass
class Wiring:
    """It is applied last, so the order in which members are added does not matter."""

    sandbox: str | None = None
    servers: list[str] = field(default_factory=list)

    def roles(self, roles: Sequence[Role]) -> list[Role]:
        """Every ordinary member waits for these services, unless one of them waits for it."""
        services = [*self.servers, *filter(None, [self.sandbox])]
        earlier = {name for service in services for name in awaited_by(service, roles)}
        return [
            role
            if role.service or role.name in earlier
            else replace(role, after=tuple(dict.fromkeys((*role.after, *services))))
            for role in roles
        ]

    def arguments(
        self, shared: Mapping[str, Any], members: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Mapping[str, Any]]:
        return {name: self._arguments_of(name, shared, own) for name, own in members.items()}

    def _arguments_of(
        self, name: str, shared: Mapping[str, Any], own: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        if name in self.servers:
            own = {"tasks_per_node": ONE_FOR_EACH_GPU, **own}
        if not self.sandbox:
            return own
        host, port = (job_var(member_variable(kind, self.sandbox)) for kind in ("HOST", "PORT"))
        env: dict[str, Any] = {"NEMO_SKILLS_SANDBOX_HOST": host, "NEMO_SKILLS_SANDBOX_PORT": port}
        if name == self.sandbox:
            env |= {"LISTEN_PORT": port, "NGINX_PORT": port}
        own_env = own.get("env", {})
        if own_env is None:
            own_env = dict.fromkeys(shared["env"] if isinstance(shared.get("env"), Mapping) else ())
        elif is_blank(own_env):
            own_env = {}
        return {**own, "env": env | dict(own_env)} if isinstance(own_env, Mapping) else own
