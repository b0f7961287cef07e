"""A private PostgreSQL server, reached through a socket that only root and its own user can open."""

import signal
from pathlib import Path

import psycopg2

from harness.machine import as_user, cache_entry, require, run

SETTINGS = (
    "listen_addresses=",
    "fsync=off",
    "synchronous_commit=off",
    "full_page_writes=off",
    "jit=off",
    "max_connections=200",
    "dynamic_shared_memory_type=mmap",
)

# By data directory, and outside the objects, which are pickled. A new one costs the server a process.
_connections = {}


def require_postgres():
    """Return the directory of the newest installed server."""
    servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    require("An Airflow deployment", servers[-1] if servers else "postgres")
    return servers[-1].parent


class Postgres:
    def __init__(self, sandbox, programs):
        self._sandbox, self._programs = sandbox, programs
        self._data = sandbox.path / "postgres"
        self.url = f"postgresql+psycopg2://postgres@/postgres?host={self._data}"

    def start_from_template(self, name, populate):
        """Start on a copy of what `populate()` made of an empty database, on the first use of `name`."""
        with cache_entry(f"postgres-{self._programs.parent.name}-{name}") as template:
            if template.exists():
                run("cp", "-a", template, self._data)
            else:
                self._build(template, populate)
        self.start()

    def start(self):
        settings = [f"--{setting}" for setting in SETTINGS]
        server = [self._programs / "postgres", "-D", self._data, "-k", self._data, *settings]
        self._sandbox.spawn("postgres", *as_user("postgres"), *server)
        probe = [self._programs / "pg_isready", "--host", self._data, "--username=postgres"]
        self._sandbox.wait_ready("postgres", lambda: run(*probe, check=False).returncode == 0)

    def stop(self):
        if connection := _connections.pop(self._data, None):
            connection.close()
        self._sandbox.stop("postgres", signal.SIGINT)

    def query(self, sql, *parameters):
        with self._connection().cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def _connection(self):
        if self._data not in _connections:
            connection = psycopg2.connect(host=str(self._data), user="postgres")
            connection.autocommit = True
            _connections[self._data] = connection
        return _connections[self._data]

    def _build(self, template, populate):
        self._sandbox.directory("postgres", owner="postgres", mode=0o700)
        options = ["--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        run(*as_user("postgres"), self._programs / "initdb", *options, self._data)
        self.start()
        populate()
        self.stop()
        partial = template.with_name(f"{template.name}.partial")
        run("rm", "-rf", partial)
        run("cp", "-a", self._data, partial)
        partial.rename(template)
