"""Every Airflow process imports this, so it imports next to nothing."""

from airflow.plugins_manager import AirflowPlugin


class GpuJobsPlugin(AirflowPlugin):
    name = "gpu_jobs"
