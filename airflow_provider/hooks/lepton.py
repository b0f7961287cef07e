"""The `lepton` connection."""

from airflow_provider.hooks.base import JobHook


class LeptonHook(JobHook):
    """Reaches a DGX Cloud Lepton workspace. It needs the extra `lepton`."""

    conn_type = "lepton"
    hook_name = "DGX Cloud Lepton"
    default_conn_name = "lepton_default"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__(conn_id)
