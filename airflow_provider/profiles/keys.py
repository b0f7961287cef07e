"""The keys that a profile can have."""

import difflib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from airflow_provider.job.arguments import READERS
from airflow_provider.job.errors import InvalidJob

log = logging.getLogger(__name__)

ARGUMENTS = (*(name for name in READERS if name != "command"), "code", "poll_interval")
OWN_KEYS = ("extends", "conn_id", "connection", "forward_keys")
SKILLS_KEYS = (
    "executor",
    "ssh_tunnel",
    "job_dir",
    "docker_cmd",
    "containers",
    "env_vars",
    "required_env_vars",
    "cpu_partition",
    "timeouts",
    "default_timeout",
    "max_cpus",
    "max_memory",
    "extra_sbatch_args",
    "extra_sandbox_args",
    "slurm_header",
    "disable_gpus_per_node",
    "mail_type",
    "mail_user",
    "cluster",
    "nemo_run_dir",
    "reservation_id",
    "resource_shape_cpu",
    "skip_hf_home_check",
    "num_workers",
)
TUNNEL_KEYS = ("host", "user", "port", "identity", "job_dir", "pre_command", "shell")

_OF_THE_TASK = ("command", "deferrable", "wait_for_completion")


def known_settings(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    settings = known_keys(given, (*ARGUMENTS, *OWN_KEYS, *SKILLS_KEYS), where)
    if isinstance(tunnel := settings.get("ssh_tunnel"), Mapping):
        settings["ssh_tunnel"] = known_keys(tunnel, TUNNEL_KEYS, f"{where}, in ssh_tunnel,")
    return settings


def known_keys(given: Mapping[Any, Any], known: Collection[str], where: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = normal_key(key)
        if name in found:
            raise InvalidJob(f"{where} has the key {name} twice, in two spellings. Keep one.")
        if name in known:
            found[name] = value
        elif not name.startswith(("_", ".", "x_")):  # Such keys hold YAML's anchors.
            log.warning("%s has the unknown key %r, which is ignored.%s", where, key, _advice(name, known))
    return found


def normal_key(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def _advice(name: str, known: Collection[str]) -> str:
    if name in _OF_THE_TASK:
        return " Give it to the task."
    [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
    return f" The nearest known key is {nearest!r}."
