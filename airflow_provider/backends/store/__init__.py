"""Code kept by content under a connection's `root_dir`. docs/code.md gives the format."""

from airflow_provider.backends.store.code_store import CodeStore, Shipment

__all__ = ["CodeStore", "Shipment"]
