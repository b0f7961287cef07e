"""One job on Slurm, on DGX Cloud and on Lepton. Each cloud's connection names its image and its volume."""

from airflow.sdk import dag

from airflow_provider import DGXCloudJobOperator, LeptonJobOperator, LocalCode, SlurmJobOperator

JOB = {
    "code": LocalCode("light"),
    "command": ["python3", "train.py", "--steps", "10"],
    "gpus_per_node": 1,
    "time_limit": "10m",
    "poll_interval": "2s",
}


@dag
def three_clouds():
    SlurmJobOperator(task_id="slurm", conn_id="training", **JOB)
    DGXCloudJobOperator(task_id="dgx_cloud", conn_id="dgx_cloud_default", **JOB)
    LeptonJobOperator(task_id="lepton", conn_id="lepton_default", **JOB)


three_clouds()
