"""What a member's task reports after each clear and mark. tests/e2e/test_group_clears.py has real Airflow."""

import asyncio
import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from airflow.models.taskinstance import TaskInstance
from airflow.sdk import DAG, BaseOperator, task_group
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowRuntimeError,
    AirflowSkipException,
    ErrorType,
    TaskDeferred,
)
from airflow.sdk.execution_time.comms import ErrorResponse
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.sdk.execution_time.xcom import XCom
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider import JobFailed, JobGroup, LocalCode, Port, Torchrun
from airflow_provider.job.identity import JobRef
from airflow_provider.lifecycle.interface import DoneStep, PauseStep
from airflow_provider.services.group_status import GroupStatusPublisher, begin_try
from airflow_provider.triggers import watcher
from airflow_provider.triggers.member import MemberTrigger

MEMBERS = ("prepare", "server", "trainer")
WAITING = (None, "scheduled", "queued", "restarting", "up_for_retry", "up_for_reschedule")
MARKS = ("failed", "success", "skipped", "upstream_failed", "removed")
SUCCESS = dict.fromkeys(MEMBERS, "succeeded")
CRASH = {"prepare": "succeeded", "server": "failed", "trainer": "cancelled"}
ADVICE = "clear all tasks of rl"


def dag_of(members=MEMBERS, command="true", **shared):
    with DAG("verdicts") as dag, JobGroup("rl", **shared) as group:
        for name in members:
            group.member(name, command=command)
    dag.resolve_template_files()
    return dag


class Store(dict):
    def set(self, key, value, retention=None):
        self[key] = json.loads(json.dumps(value))


class Run:
    """Real member tasks and the real announcer, with Airflow's rows in dicts. A job is only its outcome."""

    def __init__(self, patch, deferrable):
        self.dag = dag_of(deferrable=deferrable)
        self.job_state, self.clears, self.jobs = None, 0, 0
        self.lost_answers = 0
        self.xcoms, self.stores = defaultdict(dict), defaultdict(Store)
        self.tries, self.deferred, self.shown = defaultdict(lambda: 1), set(), []
        patch.setattr(XCom, "get_one", lambda key, task_id, **_: self.xcoms[task_id].get(key))
        patch.setattr(XCom, "set", lambda key, value, task_id, **_: self.xcoms[task_id].update({key: value}))
        patch.setattr(XCom, "delete", lambda key, task_id, **_: self.xcoms[task_id].pop(key))
        patch.setattr(RuntimeTaskInstance, "get_task_states", self._task_states)
        patch.setattr(
            "airflow_provider.groups.member_execution.MemberExecution._show_log",
            lambda _, notice, __: self.shown.append(notice.job.job_id),
        )

    def submit(self):
        self.jobs += 1
        self.xcoms["rl.job"].clear()
        begin_try(self._ti("rl.job"), self.dag.get_task("rl.job").member_task_ids)
        self._advance(lambda _: PauseStep(1))
        self.job_state = "deferred"

    def end_job(self, states, is_refused=False):
        members = {name: {"state": state, "reason": "", "job": self.jobs} for name, state in states.items()}
        if states == SUCCESS and not is_refused:
            self._advance(lambda _: DoneStep({"members": members}))
            self.job_state = "success"
            return

        def fail(_):
            raise JobFailed("It broke.", {"members": members}, member=None if is_refused else "server")

        with pytest.raises(JobFailed):
            self._advance(fail)
        self.job_state = "failed"

    def finish(self, states):
        self.submit()
        self.end_job(states)
        return self.ends()

    def clear(self, *names):
        """Airflow keeps XComs and task state."""
        self.clears += 1
        self.shown.clear()
        for name in names:
            self.tries[f"rl.{name}"] += 1
            self.deferred.discard(name)
        if "job" in names:
            self.job_state = None

    def work(self, name):
        """The number of the job whose result it returns, or a failure's message, "skipped" or "waits"."""
        task = self.dag.get_task(f"rl.{name}")
        context = {
            "ti": self._ti(task.task_id),
            "dag_run": SimpleNamespace(clear_number=self.clears),
            "task_state_store": self.stores[name],
        }
        resumes = name in self.deferred
        self.deferred.discard(name)
        try:
            return (task.execute_complete(context, {}) if resumes else task.execute(context))["job"]
        except TaskDeferred:
            self.deferred.add(name)
            return "waits"
        except AirflowRescheduleException:
            return "waits"
        except AirflowSkipException:
            return "skipped"
        except AirflowFailException as failure:
            assert ADVICE in str(failure)
            return str(failure)

    def ends(self):
        return ["red" if ADVICE in str(end) else end for end in map(self.work, MEMBERS)]

    def _task_states(self, *_, **__):
        if self.lost_answers:
            self.lost_answers -= 1
            raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR))
        return {"run": {"": self.job_state}}

    def _advance(self, advance):
        job, task = JobRef(f"/runs/{self.jobs}", str(self.jobs)), self.dag.get_task("rl.job")
        state = SimpleNamespace(
            conn_id="c", job=job, superseded=False, build=None, info=SimpleNamespace(members=())
        )
        host = SimpleNamespace(load_state=lambda: state)
        known = (self._ti("rl.job"), task.member_task_ids, self.clears, task.written_digest)
        GroupStatusPublisher(SimpleNamespace(advance=advance), host, *known).advance()

    def _ti(self, task_id):
        ids = {"dag_id": "verdicts", "run_id": "run", "task_id": task_id, "map_index": -1}
        return SimpleNamespace(**ids, try_number=self.tries[task_id])


@pytest.fixture(params=[True, False], ids=["deferred", "on_worker"])
def run(request, monkeypatch):
    return Run(monkeypatch, request.param)


def test_a_member_that_was_stopped_fails_so_that_clearing_failed_tasks_runs_it(run):
    assert run.finish(CRASH) == [1, "red", "red"]

    run.clear("job", "server", "trainer")
    run.submit()
    run.end_job(SUCCESS)

    assert [run.work("server"), run.work("trainer")] == [2, 2]
    assert run.xcoms["rl.prepare"]["return_value"]["job"] == 2


@pytest.mark.parametrize("earlier", [SUCCESS, CRASH], ids=["success", "crash"])
@pytest.mark.parametrize("waiting", WAITING)
@pytest.mark.parametrize("mark", MARKS)
def test_a_job_task_that_is_marked_while_it_waits_passes_on_nothing_of_its_last_job(
    run, earlier, waiting, mark
):
    run.finish(earlier)
    run.clear("job", *MEMBERS)
    run.job_state = waiting
    assert run.ends() == ["waits"] * 3

    run.job_state = mark

    assert run.ends() == ["red"] * 3
    assert run.shown == []


@pytest.mark.parametrize(
    ("earlier", "mark"), [(SUCCESS, "failed"), (SUCCESS, "skipped"), *((CRASH, mark) for mark in MARKS)]
)
def test_nor_does_one_that_is_marked_before_any_member_has_looked(run, earlier, mark):
    run.finish(earlier)
    run.clear("job", *MEMBERS)

    run.job_state = mark

    assert run.ends() == ["red"] * 3


@pytest.mark.parametrize("mark", MARKS)
def test_members_of_a_job_that_a_mark_has_cancelled_fail(run, mark):
    run.submit()

    run.job_state = mark

    assert run.ends() == ["red"] * 3


@pytest.mark.parametrize("mark", MARKS)
def test_members_are_skipped_only_with_a_job_task_that_never_had_a_job(run, mark):
    run.job_state = mark

    assert run.ends() == ["skipped" if mark == "skipped" else "red"] * 3


@pytest.mark.parametrize("earlier", [SUCCESS, CRASH], ids=["success", "crash"])
@pytest.mark.parametrize(("states", "ends"), [(SUCCESS, [2, 2, 2]), (CRASH, [2, "red", "red"])])
def test_members_of_a_cleared_group_report_its_new_job(run, earlier, states, ends):
    run.finish(earlier)
    run.clear("job", *MEMBERS)
    assert run.ends() == ["waits"] * 3

    assert run.finish(states) == ends
    assert run.shown == ["2"] * 3


def test_a_result_that_a_later_try_tells_again_counts(run):
    run.clear()
    run.submit()
    run.end_job(SUCCESS)
    run.job_state = "up_for_retry"
    assert run.ends() == ["waits"] * 3

    run.end_job(SUCCESS)

    assert run.ends() == [1, 1, 1]


@pytest.mark.parametrize("name", MEMBERS)
def test_a_member_of_a_failed_job_that_is_cleared_alone_says_that_nothing_was_rerun(run, name):
    run.finish(CRASH)
    run.clear(name)

    assert run.work(name).startswith("Nothing was rerun")
    assert run.shown == []


def test_a_red_member_turns_green_once_the_job_alone_has_been_run_again(run):
    run.finish(CRASH)
    run.clear("job")
    run.submit()
    run.end_job(SUCCESS)
    run.clear("trainer")

    assert run.work("trainer") == 2


@pytest.mark.parametrize("is_edited_while_it_runs", [False, True])
def test_a_member_that_is_cleared_alone_gives_no_result_of_other_arguments(run, is_edited_while_it_runs):
    run.submit()
    if is_edited_while_it_runs:
        run.dag = dag_of(command="train --better")
    run.end_job(SUCCESS)
    run.dag = dag_of(command="train --better")
    run.clear("trainer")

    assert "arguments have changed" in run.work("trainer")
    run.dag = dag_of(retries=3, poll_interval=7)
    assert run.work("trainer") == 1


def test_a_job_that_its_task_refuses_gives_no_member_a_result(run):
    run.submit()
    run.end_job(SUCCESS, is_refused=True)

    assert run.ends() == ["red"] * 3


def test_a_member_that_was_added_after_the_submit_fails(run):
    run.submit()
    run.dag = dag_of([*MEMBERS, "late"])
    run.end_job(SUCCESS)

    assert "Member late never ran" in run.work("late")


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_member_that_gets_no_answer_leaves_the_outcome_to_its_next_try(run, is_cleared):
    if is_cleared:
        run.finish(CRASH)
        run.clear("job", *MEMBERS)
    run.job_state, run.lost_answers = "up_for_retry", 5
    for _ in range(5):
        # Airflow retries this error, and no AirflowFailException.
        with pytest.raises(AirflowRuntimeError):
            run.work("trainer")
        run.tries["rl.trainer"] += 1
    assert run.ends() == ["waits"] * 3

    assert run.finish(SUCCESS) == [2 if is_cleared else 1] * 3


def test_a_members_trigger_waits_out_an_outage(monkeypatch):
    monkeypatch.setattr(watcher, "SETTLE_SECONDS", 0)
    run, trigger = Run(monkeypatch, deferrable=True), MemberTrigger("rl.job", "trainer", 0.001)
    trigger.trigger_id = 7
    monkeypatch.setattr(MemberTrigger, "task_instance", run._ti("rl.trainer"))
    run.job_state, run.lost_answers = "success", 20

    async def events():
        return [event.payload async for event in trigger.run()]

    assert (asyncio.run(events()), run.lost_answers) == ([{}], 0)


def test_the_digest_of_a_group_is_the_same_at_each_parse():
    def digest(rates):
        @task_group
        def sweep(rate):
            with JobGroup("rl", code=LocalCode("."), env={"A": BaseOperator(task_id="a").output}) as group:
                group.inference_server(command=["serve", rate], ready=Port(80), configs={"c": lambda: 1})
                group.member("trainer", command=["a.py"], launcher=Torchrun())

        with DAG("digest") as dag:
            sweep.expand(rate=rates)
        dag.resolve_template_files()
        return dag, dag.get_task("sweep.rl.job").written_digest

    (_, first), (_, second), (_, other) = digest([1, 2]), digest([1, 2]), digest([1, 3])

    assert first == second != other


@pytest.mark.parametrize(
    ("shared", "outage"),
    [({}, timedelta(minutes=100)), ({"retries": 20, "retry_delay": timedelta(hours=1)}, timedelta(hours=30))],
)
def test_a_members_tries_outlast_an_outage_and_the_retries_of_its_job(shared, outage):
    task = DagSerialization.from_dict(DagSerialization.to_dict(dag_of(**shared))).get_task("rl.trainer")
    began = datetime(2026, 1, 1, tzinfo=UTC)
    ti = TaskInstance(task, dag_version_id=None)
    ti.end_date = began

    for ti.try_number in range(1, task.retries + 1):
        ti.end_date = ti.next_retry_datetime()

    assert ti.end_date - began > outage


@pytest.fixture
def alerts(run):
    """Ends the tasks as Airflow does, and returns the tasks that ran the callback of `default_args`."""
    called = []

    def end(*names):
        called.clear()
        for name in names:
            task = run.dag.get_task(f"rl.{name}")
            before = task.on_failure_callback
            if name == "job" or ADVICE in str(run.work(name)):
                for callback in task.on_failure_callback:
                    callback(
                        {"ti": run._ti(task.task_id), "dag_run": SimpleNamespace(clear_number=run.clears)}
                    )
            task.on_failure_callback = before
        return list(called)

    run.dag = dag_of(
        default_args={"on_failure_callback": lambda context: called.append(context["ti"].task_id)}
    )
    return end


def test_a_failed_group_alerts_once_for_each_failure(run, alerts):
    for _ in range(2):
        run.submit()
        run.end_job(CRASH)
        assert alerts("job", *MEMBERS) == ["rl.job"]
        run.clear("job", *MEMBERS)


@pytest.mark.parametrize("mark", ["failed", "success"])
def test_one_member_alerts_for_a_job_task_that_was_marked(run, alerts, mark):
    run.submit()
    run.job_state = mark
    assert len(alerts(*MEMBERS)) == 1


def test_a_member_that_fails_alone_alerts(run, alerts):
    run.submit()
    run.end_job(CRASH)
    alerts("job", *MEMBERS)
    run.clear("trainer")
    assert alerts("trainer") == ["rl.trainer"]


def test_one_member_alerts_if_the_job_task_ran_no_callback(run, alerts):
    run.submit()
    run.end_job(CRASH)
    assert alerts(*MEMBERS) == ["rl.server"]


def test_a_job_task_inside_a_group_is_refused():
    from airflow.sdk import task

    @task.gpu_job
    def score(x):
        return x

    def build(add):
        with DAG("inside"), JobGroup("rl") as group:
            group.member("trainer", command="true")
            add()

    for add in (lambda: score(1), lambda: score.expand(x=[1])):
        with pytest.raises(ValueError, match=r"separate job.*task_id='rl\.score'"):
            build(add)
    build(lambda: BaseOperator(task_id="plain"))
