"""Leave room in the socket through which a triggerer's log goes to its supervisor.

Airflow logs from the event loop too. Once a job's lines had filled the socket, each such line would stop all
triggers until the supervisor had caught up.
"""

import select

import structlog


def wait_for_room() -> None:
    """Linux calls a Unix socket writable only while three quarters of it are free."""
    if channel := getattr(structlog.get_config()["logger_factory"], "io", None):
        poll = select.poll()
        poll.register(channel, select.POLLOUT)
        poll.poll()
