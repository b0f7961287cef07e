"""The history that a task keeps, and what it counts in Airflow's metrics."""

import json
import re
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

from airflow.sdk._shared.secrets_masker import _secrets_masker

from airflow_provider import JobOperator
from airflow_provider.job.errors import Outage, Refused
from airflow_provider.job.identity import JobRef
from airflow_provider.job.masking import Masker
from airflow_provider.job.result import JobFailed
from airflow_provider.job.serialization import from_json, to_json
from airflow_provider.job.spec import build_spec
from airflow_provider.job.status import JobStatus, Span, State
from airflow_provider.lifecycle.history import (
    ERROR_KEY,
    HISTORY_KEY,
    MAX_JOBS,
    History,
    LiveStatus,
    PastJob,
    TaskError,
)
from airflow_provider.lifecycle.interface import WatchStep
from airflow_provider.lifecycle.lifecycle import cancel_or_warn
from airflow_provider.lifecycle.monitor import JobMonitor, follow_job
from airflow_provider.lifecycle.polling import PollResult
from airflow_provider.operators.runtime import AirflowMasker
from airflow_provider.runner.render import command_script
from airflow_provider.services import task_instances

QUEUED = PastJob("a", "/runs/a", "1", "cluster", 1, 0, 1000, JobStatus(State.PENDING), 1000)
RUNNING = JobStatus(State.RUNNING, gpus=8, gpu_hours=1, spans=(Span(1060),))


class Store(dict):
    def set(self, key, value, retention):
        self[key] = value


def test_a_job_is_counted_once_with_its_queue_time_run_time_and_gpu_hours(monkeypatch):
    monkeypatch.setattr(task_instances, "stats", stats := Mock())
    monkeypatch.setattr(task_instances, "LiveStatusStore", lambda _: Mock(load=LiveStatus))
    store = Store({HISTORY_KEY: to_json(History((QUEUED,)))})
    context = {"ti": SimpleNamespace(dag_id="d", task_id="t", try_number=1), "task_state_store": store}
    requeued = JobStatus(State.SUCCEEDED, gpu_hours=0.5, spans=(Span(1060, 1100), Span(1200, 1230)))

    for _ in range(2):
        backend = Mock(read_logs=lambda _: [None])
        task_instances.XComHistoryRecorder(context, lambda _, backend=backend: backend).note_end(
            JobRef("/runs/a"), requeued
        )

    assert [call.args for call in stats.mock_calls] == [
        ("gpujobs.queue_time", timedelta(seconds=160)),
        ("gpujobs.run_time", timedelta(seconds=70)),
        ("gpujobs.gpu_hours", 0.5),
        ("gpujobs.gpu_seconds", 1800),
    ]
    assert from_json(History, store[HISTORY_KEY]).gpu_hours == 0.5


def test_gpu_hours_grow_on_the_page_without_a_write_for_each_poll():
    live = LiveStatus("a").having_seen(RUNNING, 2000)

    assert live.having_seen(replace(RUNNING, gpu_hours=1.1), 2010) == live
    assert History((QUEUED,)).as_of(live, 2000 + 1800).gpu_hours == 5
    assert History((QUEUED,)).as_of(live, None).gpu_hours == 1
    assert History((QUEUED,)).as_of(live.cancelled("marked", 2900), None).gpu_hours == 3


def test_jobs_that_drop_out_of_the_history_still_count():
    history = History()

    for number in range(MAX_JOBS + 5):
        history = history.with_job(replace(QUEUED, name=str(number), status=RUNNING))

    assert (len(history.jobs), history.gpu_hours) == (MAX_JOBS, MAX_JOBS + 5)


def test_large_curves_are_posted_rarely_and_a_new_state_at_once():
    monitor = JobMonitor(WatchStep("cluster", JobRef("/runs/a", "1")), live=LiveStatus("a"))

    def is_posted(now, status=RUNNING):
        monitor.update(PollResult(status, metrics=b'{"loss": 1, "lr": 1}\n' * 300), now)
        return monitor.take_live_update(now) is not None

    assert [is_posted(now) for now in (1, 2, 3, 30)] == [True, False, False, True]
    assert is_posted(31, JobStatus(State.SUCCEEDED))


def test_a_damaged_history_starts_anew_and_fails_no_task():
    store = Store({HISTORY_KEY: {"jobs": "damaged"}})
    context = {"ti": SimpleNamespace(), "task_state_store": store}

    assert task_instances.XComHistoryRecorder(context, None)._load() == History()


def test_an_error_is_stored_masked_and_short_unless_the_job_has_its_cause():
    store = Store()
    recorder = task_instances.XComHistoryRecorder(
        {"ti": SimpleNamespace(try_number=2), "task_state_store": store}, None
    )
    masker = Masker()
    masker.add("KEY", "very-secret")

    recorder.note_error(JobFailed("It failed.", {"failure": {"kind": "user_code"}}), masker.mask)
    assert store == {}
    recorder.note_error(Refused(f"very-secret\0\udc80{'x' * 100_000} is refused"), masker.mask)

    error = from_json(TaskError, store[ERROR_KEY])
    assert (error.try_number, error.message[:5], error.message[-11:]) == (2, "***?x", " is refused")
    assert len(error.message) < 10_000


def test_a_job_that_is_given_up_is_shown_as_cancelled_only_if_the_cancel_worked():
    def cancels(**behaviour):
        runtime = Mock(**{f"connect.return_value.cancel.{name}": value for name, value in behaviour.items()})
        cancel_or_warn(runtime, "cluster", JobRef("/runs/a"), "its task was marked failed")
        return [call.args for call in runtime.recorder.note_cancel.mock_calls]

    assert cancels() == [(JobRef("/runs/a"), "its task was marked failed")]
    assert cancels(side_effect=Outage("It is down.")) == []


def test_a_killed_worker_that_polls_on_leaves_its_cancel_on_the_page_until_the_job_ends(monkeypatch):
    posted = [None]
    monkeypatch.setattr(task_instances, "XCom", SimpleNamespace(get_one=lambda **_: posted[-1]))
    monkeypatch.setattr(task_instances, "set_progress_xcom", lambda _, value, **ids: posted.append(value))
    ti = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1)
    recorder = task_instances.XComHistoryRecorder({"ti": ti, "task_state_store": Store()}, Mock())
    waiter = JobOperator(task_id="t", command="true", deferrable=False)._waiter(Mock(recorder=recorder))
    job, shown = JobRef("/runs/a", "1"), []
    statuses = iter([RUNNING, replace(RUNNING, reason="It is stopping."), JobStatus(State.SUCCEEDED)])
    poller = Mock(poll=lambda requests: {requests[0]: PollResult(next(statuses))})

    def between_polls(*_):
        shown.append(waiter.live_store.load(job.name).status.state)
        if len(shown) == 1:
            recorder.note_cancel(job, "its task was marked failed")

    follow_job(WatchStep("cluster", job), poller, print, between_polls, live_store=waiter.live_store)

    assert shown == [State.RUNNING, State.CANCELLED]
    assert waiter.live_store.load(job.name).status.state is State.SUCCEEDED


def test_a_cancel_that_overtakes_the_first_post_stays_on_the_page(monkeypatch):
    store = task_instances.LiveStatusStore(SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1))
    posted = [None]

    def write(_key, value, **ids):
        if posted == [None]:
            store.post_cancel("a", "its task was marked failed")
        posted.append(value)

    monkeypatch.setattr(task_instances, "XCom", SimpleNamespace(get_one=lambda **_: posted[-1]))
    monkeypatch.setattr(task_instances, "set_progress_xcom", write)

    store.post(LiveStatus("a").having_seen(RUNNING, 1000.0))

    shown = store.load("a").status
    assert (shown.state, shown.reason) == (State.CANCELLED, "its task was marked failed")


def test_scripts_and_requests_hide_what_rendered_templates_do():
    secret = 'it\'s "hush" secret'
    _secrets_masker().add_mask(secret)
    spec = build_spec({"command": f"login {secret}", "env": {"HF_TOKEN": "typed-in", "PLAIN": "it's shown"}})
    request = json.dumps({"spec": {"a": [{"b": {"c": {"d": {"e": secret, "password": "typed-in"}}}}]}})

    shown = AirflowMasker().mask_scripts(spec, {"command.sh": command_script(spec), "request a": request})

    assert not re.search("hush|typed-in", json.dumps(shown))
    assert "export PLAIN=" in shown["command.sh"]
