import pytest

from airflow_provider.backends.dgx_cloud import client
from harness.runai import RunaiServer


@pytest.fixture
def runai(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0, 0, 0))
    # A later server may get the port of an earlier one.
    client._client.cache_clear()
    with RunaiServer(tmp_path / "runai", page_size=2) as server:
        yield server
