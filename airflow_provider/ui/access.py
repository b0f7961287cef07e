"""Whose jobs a user may see: those of the DAGs whose task logs the user may read."""

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.models.dag import DagModel
from sqlalchemy.orm import Session


def readable_dags(session: Session, user: BaseUser, dag_ids: list[str]) -> list[str]:
    """The auth manager's own filter asks only for the right to see a DAG, which is less."""
    teams = DagModel.get_dag_id_to_team_name_mapping(dag_ids, session=session)
    return [
        dag_id
        for dag_id in dag_ids
        if get_auth_manager().is_authorized_dag(
            method="GET",
            access_entity=DagAccessEntity.TASK_LOGS,
            details=DagDetails(id=dag_id, team_name=teams.get(dag_id)),
            user=user,
        )
    ]
