"""A real Airflow: API server, scheduler with LocalExecutor, DAG processor and triggerer, on PostgreSQL."""

import json
import os
import secrets
import shutil
import sys
import textwrap
from datetime import UTC, datetime
from pathlib import Path

from harness.airflow_api import AirflowApi
from harness.airflow_config import USERS, airflow_environment
from harness.dag_run import DagRun
from harness.freezing import frozen
from harness.machine import LOOPBACK, SYSTEM_PATH, free_port, run
from harness.postgres import Postgres, require_postgres
from harness.sandbox import Sandbox, Service, end
from harness.waiting import wait_until

MAIN = Path(__file__).with_name("airflow_main.py")
AUTH_MANAGER = Path(__file__).with_name("dag_rights.py")
COMPONENTS = ("api-server", "scheduler", "dag-processor", "triggerer")
PRINT_VERSION = "from importlib.metadata import version; print(version('apache-airflow-core'))"


class AirflowDeployment(Service):
    """`python` is the interpreter that runs Airflow; it needs psycopg2 and asyncpg.

    `config` overrides settings, as in `{"core.parallelism": 2}`, and `env` adds variables.
    """

    # Those that start with the deployment.
    components = COMPONENTS

    def __init__(self, *, python=sys.executable, config=None, env=None):
        postgres_programs = require_postgres()
        self.python = Path(python)
        self.sandbox = Sandbox("airflow")
        self.home = self.sandbox.directory("home", mode=0o700)
        self.dags_folder = self.sandbox.directory("home/dags")
        self.database = Postgres(self.sandbox, postgres_programs)
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.password = secrets.token_urlsafe()
        self.api = AirflowApi(self.url)
        self.env = {
            "AIRFLOW_HOME": str(self.home),
            # Keeps ~/.gpujobs and ~/.ssh apart from the developer's.
            "HOME": str(self.home),
            "PATH": f"{self.python.parent}:{os.environ['PATH']}:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "no_proxy": "*",
            **airflow_environment(self.url, self.database.url, config or {}),
            **(env or {}),
        }

    @property
    def is_3_3(self):
        """Whether this is Airflow 3.3, for the tests of what later releases do in another way."""
        return self.api("GET", "/version")["version"].startswith("3.3.")

    def add_dag(self, source, dag_id=None):
        """Write a file with one DAG, wait until it is parsed, and return its id.

        The source can use `DAG_ID`, a fresh id. Passing an earlier `dag_id` replaces that file.
        """
        name = dag_id or f"dag_{secrets.token_hex(6)}"
        written = datetime.now(UTC)
        self.write_dag(source, name)
        return wait_until(lambda: self._parsed_dag(f"{name}.py", written), 120, explain=self.sandbox.logs)

    def write_dag(self, source, dag_id):
        """Workers read the file at once, and do not wait until it is parsed."""
        draft = self.home / f"{dag_id}.py"
        draft.write_text(f"DAG_ID = {dag_id!r}\n{textwrap.dedent(source)}")
        draft.rename(self.dags_folder / draft.name)

    def add_connection(self, conn_id, connection):
        body = {**connection, "connection_id": conn_id, "extra": json.dumps(connection.get("extra", {}))}
        self.api("DELETE", f"/connections/{conn_id}", missing_ok=True)
        self.api("POST", "/connections", body)
        return conn_id

    def set_variable(self, key, value):
        self.api("DELETE", f"/variables/{key}", missing_ok=True)
        self.api("POST", "/variables", {"key": key, "value": value})

    def add_pool(self, name, slots=1):
        self.api("POST", "/pools", {"name": name, "slots": slots})
        return name

    def resize_pool(self, name, slots):
        """With no slots, its tasks stay `scheduled`."""
        body = {"name": name, "slots": slots, "include_deferred": False}
        self.api("PATCH", f"/pools/{name}", body, update_mask="slots")

    def pause(self, dag_id, is_paused=True):
        self.api("PATCH", f"/dags/{dag_id}", {"is_paused": is_paused}, update_mask="is_paused")

    def pool(self, name="default_pool"):
        """Holds `occupied_slots`, `running_slots`, `deferred_slots` and so on."""
        return self.api("GET", f"/pools/{name}")

    def trigger(self, dag_id, conf=None, logical_date=None):
        """Without a `logical_date`, templates have no `ds`."""
        body = {"conf": conf or {}, "logical_date": logical_date}
        return DagRun(self, dag_id, self.api("POST", f"/dags/{dag_id}/dagRuns", body)["dag_run_id"])

    def backfill(self, dag_id, from_date, to_date):
        """Its runs, oldest first."""
        self.api("POST", "/backfills", {"dag_id": dag_id, "from_date": from_date, "to_date": to_date})
        sql = "SELECT run_id FROM dag_run WHERE dag_id = %s AND run_type = 'backfill' ORDER BY logical_date"
        return [DagRun(self, dag_id, run_id) for [run_id] in self.database.query(sql, dag_id)]

    def cli(self, *arguments, **options):
        return run(self.python, "-P", MAIN, *arguments, env=self.env, cwd=self.home, **options).stdout

    def start_component(self, name):
        """Start one of COMPONENTS, or another of its kind, such as `triggerer_2`."""
        self._spawn(name)
        self._wait_ready(name)

    def stop_component(self, name):
        """SIGTERM, and wait for the exit. A scheduler waits for its running tasks first."""
        self.sandbox.stop(name)

    def kill_component(self, name):
        """SIGKILL it and its children, so a scheduler's workers too. Detached jobs live on."""
        process = self.sandbox.process(name)
        end([process, *process.children(recursive=True)])

    def frozen_component(self, name):
        """In this context it lives, but does nothing, and so misses its heartbeats."""
        process = self.sandbox.process(name)
        return frozen([process, *process.children(recursive=True)])

    def upgrade(self, python):
        """With all components stopped: migrate the database, and start them with another interpreter."""
        self.env["PATH"] = self.env["PATH"].replace(str(self.python.parent), str(Path(python).parent), 1)
        self.python = Path(python)
        self.cli("db", "migrate")
        self._start_components()

    def close(self):
        # A killed PostgreSQL would leave its shared memory behind.
        self.database.stop()
        super().close()

    def _start(self):
        passwords = json.dumps(dict.fromkeys(USERS, self.password))
        self.sandbox.write("home/simple_auth_manager_passwords.json.generated", passwords)
        # Airflow imports from this folder.
        shutil.copy(AUTH_MANAGER, self.sandbox.directory("home/config"))
        version = run(self.python, "-c", PRINT_VERSION).stdout.strip()
        self.database.start_from_template(f"airflow-{version}", lambda: self.cli("db", "migrate"))
        self._prepare_database()
        # Otherwise the components race to write it.
        (self.home / "airflow.cfg").touch()
        self._start_components()

    def _start_components(self):
        for name in self.components:
            self._spawn(name)
        for name in self.components:
            self._wait_ready(name)
        self.api.log_in("admin", self.password)

    def _prepare_database(self):
        """For a subclass that needs rows before any component starts."""

    def _spawn(self, name):
        self.sandbox.spawn(name, self.python, "-P", MAIN, *self._arguments(name), env=self.env)

    def _arguments(self, name):
        command = name.partition("_")[0]
        flags = {
            "api-server": ["--host", LOOPBACK, "--port", self.port],
            "scheduler": ["--skip-serve-logs"],
            "dag-processor": [],
            "triggerer": ["--skip-serve-logs"],
        }
        return [command, *flags[command]]

    def _wait_ready(self, name):
        command = name.partition("_")[0]
        if command == "api-server":
            self.sandbox.wait_ready(name, self.api.is_up, timeout=240)
            return
        job_type = command.title().replace("-", "") + "Job"
        spawned = datetime.fromtimestamp((self.sandbox.path / f"daemons/{name}.pid").stat().st_mtime, UTC)
        sql = "SELECT id FROM job WHERE job_type = %s AND start_date > %s"
        self.sandbox.wait_ready(name, lambda: self.database.query(sql, job_type, spawned), timeout=240)

    def _parsed_dag(self, file_name, since):
        errors = "SELECT stacktrace FROM import_error WHERE filename = %s AND timestamp > %s"
        if rows := self.database.query(errors, file_name, since):
            raise ImportError(rows[0][0])
        dags = """
            SELECT dag_id FROM dag JOIN serialized_dag USING (dag_id)
            WHERE relative_fileloc = %s AND last_parsed_time > %s
        """
        rows = self.database.query(dags, file_name, since)
        return rows and rows[0][0]


class WarmAirflow(AirflowDeployment):
    """Cheaper to run: tasks are forked with the provider loaded. `airflow_main.py` has the short cuts."""

    def __init__(self, config=None):
        # The reaper would cancel and close runs that tests have abandoned on purpose.
        config = {"gpujobs.reaper_interval": 0, **(config or {})}
        super().__init__(config=config, env={"GPUJOBS_TEST_WARM": "1"})
