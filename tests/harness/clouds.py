"""The servers that play the clouds, by the type of their connection."""

from importlib import import_module

_SERVERS = {"dgx_cloud": ("harness.runai", "RunaiServer"), "lepton": ("harness.lepton", "LeptonServer")}
CLOUDS = tuple(_SERVERS)


def cloud_server(conn_type, **options):
    # The vendors' packages take seconds to import, so only the tests that need one do.
    module, name = _SERVERS[conn_type]
    return getattr(import_module(module), name)(**options)
