import pytest

from airflow_provider.backends.kinds import BACKENDS
from harness.clouds import cloud_server
from harness.host import Task, backend_for


@pytest.fixture
def slurm(cluster):
    return backend_for(cluster.connection())


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return backend_for({"conn_type": "gpujobs_local", "extra": {"root_dir": str(tmp_path / "the root")}})


@pytest.fixture
def dgx_cloud():
    with cloud_server("dgx_cloud") as server:
        yield backend_for(server.connection())


@pytest.fixture
def lepton():
    with cloud_server("lepton") as server:
        yield backend_for(server.connection())


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each folder under backends/ must have a fixture of its name here."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["slurm", "local"])
def shell_backend(request):
    """One whose run directories the worker reaches."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def task(backend):
    return Task(backend)
