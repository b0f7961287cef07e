"""What all job operators share: Airflow's entry points, the arguments of a job, and the links on its page.

`LifecycleOperator._run` is where a task starts. `BaseJobOperator._request` merges the arguments with the
profile (profiles/resolve.py), and `TaskExecution` (execution.py) then runs the job.

DAG files import this module. What only a running task needs is imported when it runs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, BaseOperatorLink, Context, XComArg, conf
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferralError, TaskDeferralTimeout

from airflow_provider.compat.authoring import KeyedOutputOperator, refuse_loop
from airflow_provider.job.checkpoints import LatestCheckpoint
from airflow_provider.job.command import BatchScript
from airflow_provider.job.launchers import Launcher
from airflow_provider.job.python_env import PythonEnv
from airflow_provider.job.recovery import Recovery
from airflow_provider.job.spec import NAMED_ITEMS, READERS, JobSpec, read_arguments
from airflow_provider.job.values import is_blank, parse_bool, parse_poll_interval, parse_switch
from airflow_provider.operators.previous import PreviousResult
from airflow_provider.operators.spare_tries import OperatorWithSpareTries
from airflow_provider.operators.templating import TemplatedOperator, known_now, with_placeholders
from airflow_provider.packaging.sources import Code, read_code
from airflow_provider.page_paths import TaskKey, root_of, tab_path
from airflow_provider.profiles.profile import Reference

if TYPE_CHECKING:
    from airflow_provider.compat.authoring import TaskInstanceKey
    from airflow_provider.lifecycle.interface import JobRequest, Lifecycle
    from airflow_provider.operators.execution import StepWaiter, TaskExecution
    from airflow_provider.operators.runtime import AirflowRuntime
    from airflow_provider.operators.service_users import ServiceUse
    from airflow_provider.profiles.resolve import ProfileDefaults


Count = int | str
Duration = timedelta | str | int | float
ShellLines = str | Sequence[str]
_CHECKS = {
    "code": lambda _, value: read_code(value),
    "cache": parse_bool,
    "deferrable": parse_bool,
    "wait_for_completion": parse_bool,
    "poll_interval": parse_poll_interval,
}


class JobPageLink(BaseOperatorLink):
    """The button that opens the job page. Airflow asks for links on the worker, after each run."""

    name = "Job page"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        index = -1 if ti_key.map_index is None else ti_key.map_index
        task = TaskKey(ti_key.dag_id, ti_key.run_id, ti_key.task_id, index)
        return root_of(conf.get("api", "base_url", fallback="")) + tab_path(task)


class ConsoleLink(BaseOperatorLink):
    """The connection's dashboard, or else the vendor's console. Airflow shows no button for an empty link."""

    name = "Console"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        return getattr(operator, "console_url", None) or ""


class CheckedOperator(BaseOperator):
    """An operator with a `conn_id` and a `profile`, which `gpujobs check` and `dry_run` check."""

    def dry_run(self) -> None:
        """Raise InvalidJob for all that `gpujobs check` finds wrong with this task. It calls no cluster."""
        from airflow_provider.operators.check import dry_run

        dry_run(self)


class LifecycleOperator(OperatorWithSpareTries, TemplatedOperator, KeyedOutputOperator, CheckedOperator):
    """An operator that runs a `Lifecycle`, and defers between its steps. Subclasses define `_lifecycle`."""

    ui_color = "#d8ecb8"
    operator_extra_links: Collection[BaseOperatorLink] = (JobPageLink(), ConsoleLink())

    # A subclass for one backend sets these three.
    required_conn_type: ClassVar[str | None] = None
    trigger_path: ClassVar[str] = "airflow_provider.triggers.job.JobTrigger"
    default_conn_id: ClassVar[str | None] = None

    # An f-string turns `previous_result()` into a template that calls this.
    previous_result = PreviousResult

    conn_id: str | None
    profile: Reference | None
    deferrable: bool | str
    # False if `conn_id` is only the class's default, which a profile's connection replaces.
    _names_connection = True
    _loaded_defaults: ProfileDefaults | None = None
    _execution: TaskExecution | None = None
    # The servers that this try uses. Each `JobService` around the task adds its own, on the worker.
    service_uses: tuple[ServiceUse, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        refuse_loop(self)

    def execute(self, context: Context) -> Any:
        from airflow_provider.operators.execution import write_first_xcoms

        write_first_xcoms(context["ti"])
        return self._run(context)

    def execute_complete(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        return self._run(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Continue after a deferral, also one that timed out or whose trigger crashed.

        In those two cases, Airflow would fail the task and leave its job running.
        """
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            return self._run(context)
        except TaskDeferralError:
            return self._run(context, after_trigger_error=True)

    def on_kill(self) -> None:
        if self._execution:
            self._execution.kill()

    def _run(
        self, context: Context, event: Mapping[str, Any] | None = None, after_trigger_error: bool = False
    ) -> Any:
        """Run the task until it defers or ends.

        `event` comes from the trigger that ended the last deferral.
        """
        from airflow_provider.compat.runtime import alarm_between_requests
        from airflow_provider.operators.execution import (
            TaskExecution,
            as_airflow_failures,
            attach_result,
            read_watch_result,
        )
        from airflow_provider.operators.runtime import AirflowRuntime
        from airflow_provider.operators.service_users import ServiceGuard

        runtime = AirflowRuntime(context, {self._conn_id: self.required_conn_type}, self._profile_secret)
        self._execution = execution = TaskExecution(
            runtime, ServiceGuard(self.service_uses) if self.service_uses else None
        )
        with alarm_between_requests(), as_airflow_failures(), execution.cancel_job_on_failure():
            if after_trigger_error:
                execution.count_trigger_error()
            waiter = self._waiter(runtime)
            result = execution.run(partial(self._lifecycle, runtime), waiter, read_watch_result(event))
        attach_result(context, self.outlets, result)
        return result

    def _lifecycle(self, runtime: AirflowRuntime) -> Lifecycle:
        """Build the lifecycle from the rendered arguments."""
        raise NotImplementedError

    def _waiter(self, runtime: AirflowRuntime) -> StepWaiter:
        from airflow_provider.operators.execution import StepWaiter

        trigger = self.trigger_path if parse_switch("deferrable", self.deferrable) else None
        return StepWaiter(
            trigger, self.execution_timeout, runtime.recorder.live_store, runtime.note_other_clears
        )

    def _profile_secret(self, key: str) -> str | None:
        return self._defaults.secret(key)

    @property
    def console_url(self) -> str | None:
        return self._execution.console_url if self._execution else None

    @property
    def _conn_id(self) -> str | None:
        return None if self.conn_id is None else str(self.conn_id).strip()

    @property
    def _defaults(self) -> ProfileDefaults:
        """The defaults from the task's profile and connection. They are read once, on the worker."""
        from airflow_provider.operators.runtime import defaults_of

        if self._loaded_defaults is None:
            is_named = self._names_connection or self.conn_id != self.default_conn_id
            conn_id, default = (self.conn_id, None) if is_named else (None, self.default_conn_id)
            self._loaded_defaults = defaults_of(self, self.profile, conn_id, default, self.required_conn_type)
        return self._loaded_defaults


def argument_names(constructor: Callable[..., None]) -> tuple[str, ...]:
    """The arguments that a constructor names, in the order in which they are rendered."""
    parameters = inspect.signature(constructor).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


class BaseJobOperator(LifecycleOperator):
    """Upload code, submit one job, wait for it and return its result.

    All job operators take these arguments. See docs/reference/operators.md.

    :param conn_id: The Airflow connection, which says where the job runs.
    :param profile: A file or a `Profile` with defaults for these arguments.
    :param command: What to run, in the code directory. A list is an exact argv, with no splitting or
        expansion. A string is a bash script that stops at its first failure. On Slurm, a `BatchScript` runs
        your own sbatch script.
    :param code: The files to upload: a `GitCode`, a `LocalCode`, a dict of them by sub-directory, or the
        output of a `StageCodeOperator`.
    :param copy_code: If true, the job gets writable copies of its files instead of read-only hard links.
    :param code_dir: A directory that is already on the cluster, to use instead of `code`. The job runs there,
        with whatever the directory contains at that time.
    :param python_env: A `PythonEnv`, or the path of its file in `code`. The command runs in that environment,
        which is built first if no earlier job has built it. `False` drops a profile's.
    :param launcher: What starts the command, such as `Torchrun()`.
    :param image: The container image.
    :param mounts: The directories or volumes to mount in the container.
    :param container_runtime: `pyxis`, `apptainer`, `singularity`, `docker` or `podman`. The default is the
        first one that is available.
    :param env: Environment variables. Names and values arrive unchanged, and `None` leaves a variable unset.
        A value that needs a shell, such as `"~/bin:$PATH"`, is refused: use `job_var` or `setup`.
    :param secrets: A dict from the name of an environment variable to the key of an Airflow Variable. The
        values are masked in logs. They travel in a file of mode 0600, which is removed when the job ends.
    :param configs: Files to write to `JOB_CONFIG_DIR`, by name. A value is text, or a dict or list that is
        written as JSON or YAML, according to the name's suffix. Text such as `"1e5"` stays text for any YAML
        parser.
    :param setup: Shell lines, as a string or a list, that run before the command in each task's shell.
    :param host_setup: Shell lines that run once, before any task starts. Put `module load` here.
    :param checkpoint_dir: The job's `JOB_CHECKPOINT_DIR`. Set it to continue the work of another run. By
        default each task instance has its own directory under the connection's `checkpoint_root`. A relative
        path also starts there. A path inside `mounts` is translated to the host's.
    :param resume_from: A `LatestCheckpoint`, which finds the checkpoint to continue from at each start, and
        tells the command.
    :param nodes: The number of nodes. The default is 1.
    :param gpus_per_node: The number of GPUs on each node. The default is none.
    :param tasks_per_node: How many copies of the command run on each node. The default is 1. It must be 1
        with a launcher that starts the processes itself, such as `Torchrun`.
    :param cpus_per_task: The CPUs of each task. Under `Torchrun` a node has one task, so this covers all
        processes of the node.
    :param memory: The memory of each node, such as `"64G"`. A bare number is MB.
    :param time_limit: A `timedelta`, or text such as `"4h"`, `"PT4H"` or Slurm's `"1-12:00:00"`. A bare
        number is minutes. Slurm rounds up to a minute.
    :param max_resumes: How many times, within one try, the job continues after a time limit, a preemption or
        a node failure. By default it does not, except after an eviction or a lost node on Kubernetes. On
        Slurm, a job at its time limit requeues itself.
    :param recovery: A `Recovery`, which checks the nodes first, and continues the job after a hardware
        failure, a network failure or a hang.
    :param max_gpu_hours: The budget of the task instance, over all its tries. The job gets its stop signal
        before that is used up, and the task fails without retries. A clear starts a new budget.
    :param stop_signal: The signal that announces the time limit: `TERM` (the default), `INT`, `HUP`, `QUIT`,
        `USR1` or `USR2`. A signal is sent only if you set this, `stop_grace`, `max_resumes` or
        `max_gpu_hours`.
    :param stop_grace: How long before the time limit the signal is sent. The default is `"2m"`, or a quarter
        of `time_limit` if that is less.
    :param pending_timeout: Cancel the job and fail if it is queued for this long. Give a unit, as in `"2h"`.
    :param stall_timeout: Cancel the job and fail if it prints nothing for this long. Give a unit. With
        `recovery`, the job is restarted.
    :param array: Run the command many times as one job. Give indices (`"0-99"`, `"1,3,5"`, `"0-15:4"`,
        `range(100)`), or a list with a dict of parameters for each element.
    :param max_running: How many elements of the array may run at once. `array="0-99%10"` also sets this.
    :param max_failed: How many elements of the array may fail without failing the task.
    :param depends_on_jobs: The jobs that this one waits for: a task's output, a job id, text such as
        `"afterany:12:13"`, or a list of these.
    :param dependency_type: The type of each dependency that names none. The default is `afterok`.
    :param log_file: A path on the cluster that gets a copy of the job's output.
    :param stderr_file: A path that gets the copy of standard error. Without it, `log_file` gets both streams.
    :param fetch: Patterns of files to download when the job has ended.
    :param fetch_to: Where the fetched files go: a directory on the worker, or the URL of an object store.
    :param measure_gpus: If true, sample the memory and utilisation of the GPUs, and add them to the result.
    :param metrics_from: A directory, or a list of them, under which the job writes TensorBoard events. Their
        scalars are plotted. The default is the checkpoint and working directories, and `False` turns the
        search off. DGX Cloud and Lepton refuse it.
    :param cache: If true, return the result of an earlier success with the same code, arguments and inputs,
        and submit nothing. A clear runs the job again. See docs/guides/reuse.md.
    :param deferrable: If true, wait in the triggerer. If false, wait on the worker.
    :param poll_interval: How often to read the job's state and log. A bare number is seconds. The default is
        10.
    :param wait_for_completion: If false, the task succeeds as soon as the job is submitted. You then cannot
        use `fetch`, `pending_timeout`, `stall_timeout` or `recovery`, and `max_resumes` only on Slurm.
    """

    template_fields_renderers = {"command": "bash", "env": "json", "configs": "json"}  # noqa: RUF012

    # Every argument is an attribute. These are the ones that are read by name.
    command: Any
    array: Any
    cache: bool | str | None
    memory: int | str | None
    poll_interval: Duration | None
    wait_for_completion: bool | str

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        profile: Reference | None = None,
        command: str | Sequence[Any] | BatchScript,
        code: Code | XComArg | None = None,
        python_env: PythonEnv | str | bool | None = None,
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
        resume_from: LatestCheckpoint | None = None,
        copy_code: bool | str | None = None,
        max_resumes: Count | None = None,
        recovery: Recovery | bool | None = None,
        max_gpu_hours: float | str | None = None,
        stop_signal: str | int | None = None,
        stop_grace: timedelta | str | None = None,
        stall_timeout: timedelta | str | None = None,
        pending_timeout: timedelta | str | None = None,
        code_dir: str | None = None,
        image: str | None = None,
        mounts: Sequence[str | Mapping[str, Any]] | None = None,
        container_runtime: str | None = None,
        measure_gpus: bool | str | None = None,
        array: str | range | Sequence[Mapping[str, Any]] | XComArg | None = None,
        max_running: Count | None = None,
        max_failed: Count | None = None,
        depends_on_jobs: Any = None,
        dependency_type: str | None = None,
        log_file: str | None = None,
        stderr_file: str | None = None,
        fetch: str | Sequence[str] | None = None,
        fetch_to: str | None = None,
        metrics_from: str | Sequence[str] | bool | None = None,
        cache: bool | str | None = None,
        deferrable: bool | str = True,
        poll_interval: Duration | None = None,
        wait_for_completion: bool | str = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._names_connection = conn_id is not None
        conn_id = self.default_conn_id if conn_id is None else conn_id
        self._keep_arguments(locals())

    template_fields: Sequence[str] = argument_names(__init__)

    def _keep_arguments(self, values: Mapping[str, object]) -> None:
        """Make attributes of a constructor's arguments, given as its `locals()`, and check them."""
        for name in values.keys() - {"self", "kwargs", "__class__"}:
            setattr(self, name, values[name])
        self._check_early()

    def _lifecycle(self, runtime: AirflowRuntime) -> Lifecycle:
        from airflow_provider.lifecycle.lifecycle import JobLifecycle, abandon
        from airflow_provider.operators.publishing import is_published
        from airflow_provider.operators.stage import launched_code
        from airflow_provider.operators.upstream import read_upstream_dirs

        # No job starts if the run's conf names code that no stage will take.
        is_launched = bool(launched_code(runtime.context))
        if isinstance(self.array, list | tuple | range) and not self.array:
            # An earlier try may have left a job, from before the upstream task ran again.
            abandon(runtime, "its array is now empty")
            raise AirflowSkipException("array is empty, so there is nothing to run.")
        upstream_dirs = cache(partial(read_upstream_dirs, runtime.context))
        request = replace(
            self._request(),
            shell_refusal=self._shell_refusal,
            read_reported_dirs=upstream_dirs,
            is_launched=is_launched,
        )
        return JobLifecycle(replace(request, keeps_checkpoints=request.cache or is_published(self)), runtime)

    def _request(self) -> JobRequest:
        """Merge the rendered arguments with their defaults into the job to run."""
        from airflow_provider.profiles.resolve import job_request

        detached = not parse_switch("wait_for_completion", self.wait_for_completion)
        request = job_request(self._defaults, self._arguments(), detached=detached)
        return replace(request, cache=parse_switch("cache", self.cache, default=False))

    def _arguments(self) -> dict[str, object]:
        return {name: getattr(self, name, None) for name in self.template_fields}

    def _check_early(self) -> None:
        """Check, when the DAG is parsed, all that templates cannot change."""
        # A mapped task is built as it runs, from upstream values that are plain text. `execute` checks those.
        if self._is_unmapped:
            return
        arguments = self._arguments()
        for name in NAMED_ITEMS:
            arguments[name] = with_placeholders(arguments.get(name))
        known = known_now(arguments)
        for name, check in _CHECKS.items():
            if not is_blank(known.get(name)):
                check(name, known[name])
        fields = read_arguments({name: value for name, value in known.items() if name in READERS})
        spec = JobSpec(**{"command": ("true",), **fields})
        if known.keys() == arguments.keys() and self.profile is None:
            spec.check_whole()
            # The members of a group may each have their own code.
            spec.check_python_env(has_code=not is_blank(known["code"]) or "members" in known)
        if detached := not parse_switch("wait_for_completion", known.get("wait_for_completion")):
            spec.check_detached()
        if parse_switch("cache", known.get("cache"), default=False):
            spec.check_cache(detached=detached)


class BaseCloudOperator(BaseJobOperator):
    """The arguments that DGX Cloud and Lepton both add."""

    def __init__(
        self,
        *,
        custom_spec: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._keep_arguments(locals())

    template_fields: Sequence[str] = (*BaseJobOperator.template_fields, *argument_names(__init__))
