"""The `dgx_cloud` connection."""

from airflow_provider.hooks.base import JobHook


class DGXCloudHook(JobHook):
    """Reaches DGX Cloud, or any other Run:ai, as an application."""

    conn_type = "dgx_cloud"
    hook_name = "DGX Cloud"
    default_conn_name = "dgx_cloud_default"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__(conn_id)
