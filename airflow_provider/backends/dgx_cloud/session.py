"""An HTTP session that may trust a private certificate authority, too."""

import ssl
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from airflow_provider.job.errors import InvalidJob


class _TrustingAdapter(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}


def open_session(ca_cert: str | None) -> requests.Session:
    session = requests.Session()
    if ca_cert:
        session.mount("https://", _TrustingAdapter(_context(ca_cert)))
    return session


def _context(ca_cert: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if "-----BEGIN" in ca_cert:
            context.load_verify_locations(cadata=_with_line_breaks(ca_cert))
        else:
            context.load_verify_locations(cafile=Path(ca_cert).expanduser())
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InvalidJob(
            f"The connection's ca_cert cannot be read: {error}. Give the text of a PEM certificate, "
            "or its path on workers and triggerers."
        ) from None
    return context


def _with_line_breaks(pem: str) -> str:
    """A form's one-line field turns them into spaces, or drops them."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    return pem.replace(begin, f"\n{begin}\n").replace(end, f"\n{end}\n").replace("\n\n", "\n")
