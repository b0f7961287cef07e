"""What Airflow reads through the `apache_airflow_provider` entry point."""

from importlib.metadata import version
from typing import Any

PACKAGE = "airflow-provider-gpu-jobs"


def _field(label: str, description: str, kind: str = "string", **schema: object) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


_ROOTS = {
    "root_dir": _field("Root directory", "Holds code, runs and checkpoints. Default: ~/.gpujobs"),
    "checkpoint_root": _field("Checkpoint root", "Where checkpoints go, if not under the root directory."),
}
_SLURM = {
    "connection-type": "slurm",
    "hook-class-name": "airflow_provider.hooks.slurm.SlurmHook",
    "hook-name": "Slurm",
    "conn-fields": {
        "key_file": _field("Key file", "The path of a private key, on workers and triggerers."),
        "private_key": _field("Private key", "The text of a private key.", format="password"),
        "private_key_passphrase": _field("Key passphrase", "For an encrypted key.", format="password"),
        "host_key": _field(
            "Host key", "A line from ssh-keyscan. Without it, known_hosts must have the host."
        ),
        "no_host_key_check": _field("Skip the host key check", "Unsafe.", "boolean", default=False),
        "proxy_jump": _field("Jump hosts", "As for ssh -J: user@host:port, with commas between several."),
        **_ROOTS,
        "account": _field("Account", "The default Slurm account."),
        "partition": _field("Partition", "The default partition."),
        "qos": _field("QOS", "The default quality of service."),
        "clusters": _field("Cluster", "As for sbatch -M, where the login node serves several."),
        "login_setup": _field(
            "Login setup", "Shell text that puts Slurm on PATH, such as: module load slurm"
        ),
        "command_prefix": _field("Command prefix", "Runs before bash, such as: kubectl exec -i login-0 --"),
    },
    "ui-field-behaviour": {
        "hidden-fields": ["schema"],
        "relabeling": {"host": "Login node", "login": "User"},
        "placeholders": {"host": "Leave empty if Slurm's commands run on this machine", "port": "22"},
    },
}
_LOCAL = {
    "connection-type": "gpujobs_local",
    "hook-class-name": "airflow_provider.hooks.local.LocalHook",
    "hook-name": "GPU jobs on this machine",
    "conn-fields": _ROOTS,
    "ui-field-behaviour": {
        "hidden-fields": ["host", "port", "login", "password", "schema"],
        "relabeling": {},
        "placeholders": {},
    },
}
_DEPLOYMENT = {
    "description": "Tells this Airflow's jobs from those of another on the same cluster account. "
    "By default it is a random id, kept in the Variable gpujobs_deployment.",
    "version_added": "0.1.0",
    "type": "string",
    "example": "production",
    "default": None,
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": PACKAGE,
        "name": "GPU Jobs",
        "description": "Run distributed training jobs, exactly once and with their true outcome.",
        "versions": [version(PACKAGE)],
        "connection-types": [_SLURM, _LOCAL],
        "config": {"gpujobs": {"description": "GPU jobs.", "options": {"deployment": _DEPLOYMENT}}},
    }
