"""A run that a person starts from Airflow's Trigger form."""

import os

from airflow.sdk import dag

from airflow_provider import GitCode, JobOperator, LocalCode, job_params

# The path or URL of a git repository that holds a train.py. With one, the form also asks for a ref.
REPOSITORY = os.environ.get("TRAINER_REPOSITORY")

form = job_params(
    conn_id=["training"],
    ref="main" if REPOSITORY else None,
    max_nodes=2,
    time_limit="10m",
    max_time_limit="4h",
    extra_args="--steps 100",
)


@dag(params=form)
def form_run():
    JobOperator(
        task_id="train",
        code=GitCode(REPOSITORY, ref=form.ref) if REPOSITORY else LocalCode("light"),
        command=["python3", "train.py", form.extra_args],
        poll_interval="2s",
        **form.arguments,
    )


form_run()
