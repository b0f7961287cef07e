"""An auth manager with rights for each DAG, which Airflow's simple one lacks."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class DagRights(SimpleAuthManager):
    """`guest` may read DAGs named `open_*`, those named `nologs_*` but for their logs, and no other."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "guest" and details and details.id:
            allowed = ("open_",) if access_entity is DagAccessEntity.TASK_LOGS else ("open_", "nologs_")
            if not details.id.startswith(allowed):
                return False
        return super().is_authorized_dag(
            method=method, user=user, access_entity=access_entity, details=details
        )
