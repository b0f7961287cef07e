"""Run sbatch with Airflow's SSHRemoteJobOperator, which ships no code."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from airflow.providers.ssh.operators.ssh_remote_job import SSHRemoteJobOperator
from airflow.sdk import Connection
from airflow.sdk.exceptions import TaskDeferred

from submitting.forking import SBATCH, serve


def submit(order):
    extra = {"key_file": order.key_file, "host_key": order.host_key}
    fields = {"conn_type": "ssh", "host": order.host, "port": order.port, "login": order.user, "extra": extra}
    os.environ["AIRFLOW_CONN_CLUSTER"] = json.dumps(fields)
    operator = SSHRemoteJobOperator(
        task_id="submit",
        ssh_conn_id="cluster",
        command=SBATCH,
        remote_base_dir=order.root,
        remote_os="posix",
        do_xcom_push=False,
    )
    try:
        operator.execute({"ti": SimpleNamespace(dag_id="dag", task_id="submit", run_id="run", try_number=1)})
    except TaskDeferred as deferral:
        # The command is detached, so sbatch may not have answered yet.
        while not Path(deferral.trigger.exit_code_file).exists():
            time.sleep(0.001)


if __name__ == "__main__":
    # The first look-up of a connection imports much of Airflow.
    os.environ["AIRFLOW_CONN_UNUSED"] = "ssh://"
    Connection.get("unused")
    serve(submit)
