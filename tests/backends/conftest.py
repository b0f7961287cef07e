import pytest

from harness.host import Task, backend_for


@pytest.fixture
def slurm(cluster):
    return backend_for(cluster.connection())


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return backend_for({"conn_type": "gpujobs_local", "extra": {"root_dir": str(tmp_path / "the root")}})


@pytest.fixture(params=["slurm", "local"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def task(backend):
    return Task(backend)
