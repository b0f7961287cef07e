import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider import CancelJobOperator


def test_a_job_of_another_connection_is_an_error_and_not_passed_over(tmp_path):
    on_a_cluster = {"job_id": "12", "run_dir": str(tmp_path / "runs/train-0123456789abcdef")}

    with pytest.raises(AirflowFailException, match="Set conn_id"):
        CancelJobOperator(task_id="cancel", job=on_a_cluster).execute({})
