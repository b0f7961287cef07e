"""Cancel the jobs that no task waits for any more, and remove old runs."""

from airflow.sdk import dag

from airflow_provider import CleanRunsOperator, ReapJobsOperator


@dag(schedule="*/15 * * * *", max_active_runs=1, default_args={"conn_id": "training"})
def maintenance():
    ReapJobsOperator(task_id="reap") >> CleanRunsOperator(task_id="clean", older_than="30d")


maintenance()
