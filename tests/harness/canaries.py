"""Awkward secrets that can be found wherever they leak, and the search for them.

Each secret holds a core of letters and digits that no quoting or escaping changes. The search looks only for
the cores, so it finds forms that the provider has never heard of.
"""

import re
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil

from airflow_provider.lifecycle.history import SCRIPTS_KEY, unpack_scripts
from harness.dag_run import MAP_INDEX

SHAPES = {
    "plain": "{}",
    "padded": "  {} \n",
    "lines": "first-{}\r\n  second-{}\n",
    "quoted": 'it\'s "{}" \\ $HOME `x` *',
    "url": "p@ss/{} +%&=é😀",
}
# These are where Airflow is meant to keep secrets.
_STORES = ("variable", "connection")


def set_secret(airflow, key, value):
    """Not through the API, whose audit log holds the value of a Variable with an ordinary name."""
    airflow.database.query("DELETE FROM variable WHERE key = %s", key)
    airflow.database.query("INSERT INTO variable (key, val, is_encrypted) VALUES (%s, %s, false)", key, value)


class Canaries:
    """Each search returns a list of leaks, as text that says where, with the words around the secret."""

    def __init__(self):
        self._mark = f"canary{secrets.token_hex(4)}"

    def new(self, shape="plain"):
        return SHAPES[shape].format(*(self._mark + secrets.token_hex(4) for _ in range(2)))

    def in_text(self, where, text):
        # PostgreSQL shows binary columns in hex.
        found = re.search(f"{self._mark}|{self._mark.encode().hex()}", text)
        return [f"{where}: {text[max(0, found.start() - 120) : found.end() + 40]!r}"] if found else []

    def in_files(self, paths):
        return [leak for path in paths for leak in self.in_text(path, _read(path))]

    def in_processes(self):
        commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        return [leak for command in commands for leak in self.in_text("a command line", command)]

    @contextmanager
    def watching_processes(self, interval=0.5):
        """Gives a set, which collects the leaks on command lines for as long as the context lasts."""
        leaks, is_over = set(), threading.Event()

        def watch():
            while not is_over.wait(interval):
                leaks.update(self.in_processes())

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield leaks
        finally:
            is_over.set()
            thread.join()

    def in_airflow(self, airflow, dag_ids):
        """All logs and tables of a deployment, and the job pages of these DAGs."""
        logs = [*(airflow.home / "logs").rglob("*.log"), *airflow.sandbox.path.glob("*.log")]
        return [*self.in_files(logs), *self.in_database(airflow.database), *self.in_pages(airflow, dag_ids)]

    def in_database(self, database):
        leaks = []
        for [table] in database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
            rows = [] if table in _STORES else database.query(f'SELECT t::text FROM "{table}" t')
            leaks += [leak for [row] in rows for leak in self.in_text(f"the table {table}", row)]
        for [packed] in database.query("SELECT value FROM task_state_store WHERE key = %s", SCRIPTS_KEY):
            leaks += self.in_text("the stored scripts", str(unpack_scripts(packed.strip('"'))))
        return leaks

    def in_pages(self, airflow, dag_ids):
        leaks = self.in_text("the list of jobs", airflow.api.page("/gpujobs/jobs"))
        sql = (
            f"SELECT DISTINCT dag_id, run_id, task_id, {MAP_INDEX} FROM task_instance WHERE dag_id = ANY(%s)"
        )
        for dag_id, run_id, task_id, index in airflow.database.query(sql, list(dag_ids)):
            page = airflow.api.page(
                f"/gpujobs/dags/{dag_id}/job", run_id=run_id, task_id=task_id, map_index=index
            )
            leaks += self.in_text(f"the page of {task_id}", page)
        return leaks


def _read(path):
    try:
        return Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return ""
