from airflow.sdk import dag, task

from airflow_provider import JobOperator, LocalCode, Torchrun


@dag(params={"epochs": 10})
def first_job():
    train = JobOperator(
        task_id="train",
        conn_id="training",  # Its type decides where the job runs: Slurm, or this machine.
        code=LocalCode("trainer"),
        command=["train.py", "--epochs", "{{ params.epochs }}"],
        launcher=Torchrun(),
        nodes=2,
        time_limit="10m",
        poll_interval="2s",
    )

    @task
    def report(job):
        return f"The model reached a loss of {job['result']['loss']:.4f}. It is in {job['checkpoint_dir']}"

    report(train.output)


first_job()
