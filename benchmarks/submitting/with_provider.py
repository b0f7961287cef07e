"""Submit through this provider's lifecycle, as far as a worker goes before it defers."""

from airflow_provider import GitCode
from airflow_provider.backends.containers.settings import ContainerSettings
from airflow_provider.backends.shell.ssh import SshShell
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.backends.slurm.backend import SlurmBackend
from airflow_provider.backends.slurm.settings import SlurmSettings
from airflow_provider.job.layout import Roots
from harness.host import Task
from submitting.forking import PARTITION, serve


def new_task(order):
    extras = {"key_file": order.key_file, "host_key": order.host_key}
    shell = SshShell(SshSettings.from_fields(order.host, order.port, order.user, None, extras))
    return Task(
        SlurmBackend(shell, Roots(order.root), SlurmSettings(partition=PARTITION), ContainerSettings())
    )


def submit(order):
    task = new_task(order)
    step = task.start("true", code=GitCode(order.repository))
    # The lifecycle answers an outage with a pause, which would look fast.
    if not (task.load_state() and task.job.job_id):
        raise RuntimeError(f"No job was submitted: {step}")


if __name__ == "__main__":
    # A task has loaded this, and with it pydantic and Airflow's logging, before any operator runs.
    import airflow.sdk.execution_time.task_runner  # noqa: F401

    serve(submit)
