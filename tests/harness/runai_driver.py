"""Drive the Run:ai platform alone, without the job runner."""

import json

from airflow_provider.backends.cloud import payload
from airflow_provider.backends.cloud.platform import WorkloadRequest
from airflow_provider.job.arguments import build_spec


def platform_for(connection):
    from airflow.sdk import Connection

    from airflow_provider.hooks.dgx_cloud import runai_platform

    extras = connection["extra"]
    return runai_platform(Connection(conn_id="test", **{**connection, "extra": json.dumps(extras)}), extras)


class Driver:
    def __init__(self, server, **extras):
        self.connection = server.connection(**extras)
        self.platform = platform_for(self.connection)

    def prepare(self, **arguments):
        spec = build_spec({"command": "true", **arguments})
        return self.platform.prepare(spec, self.connection["extra"]["root_dir"])

    def create(self, script="true", name="gj-job", held=None, is_mover=False, **arguments):
        spec, env = self.prepare(**arguments), payload.variables(script)
        request = WorkloadRequest(name, spec.image, payload.BASH_COMMAND, env, spec, held or {}, is_mover)
        return self.platform.create(request)

    def phase(self, workload):
        return self.platform.get(workload.id).phase

    def log(self, workload):
        return self.platform.read_log(workload, None).text
