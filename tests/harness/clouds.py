"""The servers that play the clouds, by the type of their connection."""

from importlib import import_module

from harness.waiting import wait_until

_SERVERS = {"dgx_cloud": ("harness.runai", "RunaiServer"), "lepton": ("harness.lepton", "LeptonServer")}
CLOUDS = tuple(_SERVERS)


def cloud_server(conn_type, **options):
    # The vendors' packages take seconds to import, so only the tests that need one do.
    module, name = _SERVERS[conn_type]
    return getattr(import_module(module), name)(**options)


def is_held(hold, name):
    """A server's `hold` keeps all workloads in the queue or, if it is text, those whose name ends so."""
    return name.endswith(hold) if isinstance(hold, str) else hold


def wait_until_free(server):
    wait_until(lambda: not any(workload.is_live for workload in server.workloads))
    assert all(pod.exit_code is not None for workload in server.workloads for pod in workload.pods)
