"""The arguments and the Airflow entry points that all job operators share.

DAG files import this module. What only a running task needs is imported when it runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferralError, TaskDeferralTimeout

from airflow_provider.job.arguments import READERS, build_spec, read_arguments
from airflow_provider.job.errors import GpuJobsError
from airflow_provider.job.launchers import Launcher
from airflow_provider.job.result import JobResult
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.values import is_blank, parse_bool, parse_poll_interval
from airflow_provider.operators.templating import TemplatedOperator, known_now, with_stand_ins
from airflow_provider.packaging.sources import Code, check_code

if TYPE_CHECKING:
    from airflow_provider.lifecycle.order import Order
    from airflow_provider.operators.stint import Stint

Count = int | str
Duration = timedelta | str | int | float
ShellLines = str | Sequence[str]

_CHECKS = {
    "code": lambda _, value: check_code(value),
    "deferrable": parse_bool,
    "wait_for_completion": parse_bool,
    "poll_interval": parse_poll_interval,
}


class BaseJobOperator(TemplatedOperator):
    """Ships code, submits one job, waits for it and returns its result. See docs/operators.md."""

    template_fields: Sequence[str] = (
        "conn_id",
        "command",
        "code",
        "launcher",
        "nodes",
        "gpus_per_node",
        "tasks_per_node",
        "cpus_per_task",
        "memory",
        "time_limit",
        "env",
        "secrets",
        "configs",
        "setup",
        "host_setup",
        "checkpoint_dir",
        "copy_code",
        "max_resumes",
        "stop_signal",
        "stop_grace",
        "stall_timeout",
        "pending_timeout",
        "deferrable",
        "poll_interval",
        "wait_for_completion",
    )
    template_fields_renderers = {"command": "bash", "env": "json", "configs": "json"}  # noqa: RUF012
    ui_color = "#d8ecb8"

    required_conn_type: ClassVar[str | None] = None
    trigger_path: ClassVar[str] = "airflow_provider.triggers.job.JobTrigger"

    def __init__(
        self,
        *,
        command: str | Sequence[Any],
        conn_id: str | None = None,
        code: Code | None = None,
        launcher: Launcher | None = None,
        nodes: Count | None = None,
        gpus_per_node: Count | None = None,
        tasks_per_node: Count | None = None,
        cpus_per_task: Count | None = None,
        memory: int | str | None = None,
        time_limit: Duration | None = None,
        env: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        configs: Mapping[str, Any] | None = None,
        setup: ShellLines | None = None,
        host_setup: ShellLines | None = None,
        checkpoint_dir: str | None = None,
        copy_code: bool | str | None = None,
        max_resumes: Count | None = None,
        stop_signal: str | int | None = None,
        stop_grace: timedelta | str | None = None,
        stall_timeout: timedelta | str | None = None,
        pending_timeout: timedelta | str | None = None,
        deferrable: bool | str = True,
        poll_interval: Duration = 10,
        wait_for_completion: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.command = command
        self.conn_id = conn_id
        self.code = code
        self.launcher = launcher
        self.nodes = nodes
        self.gpus_per_node = gpus_per_node
        self.tasks_per_node = tasks_per_node
        self.cpus_per_task = cpus_per_task
        self.memory = memory
        self.time_limit = time_limit
        self.env = env
        self.secrets = secrets
        self.configs = configs
        self.setup = setup
        self.host_setup = host_setup
        self.checkpoint_dir = checkpoint_dir
        self.copy_code = copy_code
        self.max_resumes = max_resumes
        self.stop_signal = stop_signal
        self.stop_grace = stop_grace
        self.stall_timeout = stall_timeout
        self.pending_timeout = pending_timeout
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.wait_for_completion = wait_for_completion
        self._stint: Stint | None = None
        self._check_early()

    def execute(self, context: Context) -> JobResult:
        return self._run(context)

    def execute_complete(self, context: Context, event: Mapping[str, Any] | None = None) -> JobResult:
        return self._run(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Airflow would fail the task here and leave its job running."""
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            return self._run(context)
        except TaskDeferralError:
            return self._run(context, after_watch_error=True)

    def on_kill(self) -> None:
        if self._stint:
            self._stint.kill()

    def _run(
        self, context: Context, event: Mapping[str, Any] | None = None, after_watch_error: bool = False
    ) -> JobResult:
        from airflow_provider.operators.failures import as_airflow_failures
        from airflow_provider.operators.host import AirflowHost
        from airflow_provider.operators.stint import Stint
        from airflow_provider.operators.waiting import Waiting, read_ending

        self._stint = stint = Stint(AirflowHost(context, {self._conn_id: self.required_conn_type}))
        with as_airflow_failures():
            try:
                if after_watch_error:
                    stint.count_watch_error()
                trigger = self.trigger_path if _switch("deferrable", self.deferrable) else None
                return stint.run(self._order(), Waiting(trigger, self.execution_timeout), read_ending(event))
            except AirflowTaskTimeout:
                stint.time_out()
                raise
            except GpuJobsError as error:
                stint.fail(error)
                raise

    @property
    def _conn_id(self) -> str | None:
        # Only a missing argument means this machine. An empty form field must not move a job there.
        return None if self.conn_id is None else str(self.conn_id).strip()

    def _order(self) -> Order:
        from airflow_provider.lifecycle.order import Order

        return Order(
            conn_id=self._conn_id,
            spec=build_spec({name: value for name, value in self._arguments().items() if name in READERS}),
            code=None if is_blank(self.code) else check_code(self.code),
            detached=not _switch("wait_for_completion", self.wait_for_completion),
            poll_interval=parse_poll_interval("poll_interval", self.poll_interval),
        )

    def _arguments(self) -> dict[str, object]:
        return {name: getattr(self, name, None) for name in self.template_fields}

    def _check_early(self) -> None:
        """Refuse now, when the DAG is parsed, whatever no template can still mend."""
        # A mapped task is built as it runs, from upstream values that are plain text. `execute` checks those.
        if getattr(self, "_BaseOperator__from_mapped", False):
            return
        arguments = self._arguments()
        for name in ("env", "secrets", "configs", "sbatch", "srun"):
            arguments[name] = with_stand_ins(arguments.get(name))
        known = known_now(arguments)
        for name, check in _CHECKS.items():
            if not is_blank(known.get(name)):
                check(name, known[name])
        fields = read_arguments({name: value for name, value in known.items() if name in READERS})
        spec = JobSpec(**{"command": "true", **fields})
        if not _switch("wait_for_completion", known.get("wait_for_completion")):
            spec.check_detached()


def _switch(name: str, value: object) -> bool:
    return is_blank(value) or parse_bool(name, value)
