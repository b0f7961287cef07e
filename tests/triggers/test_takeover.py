"""A crowd of triggers starts at once. Jobs that run or have ended are taken over before those that wait."""

import asyncio
import threading
import time
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time.xcom import XCom

from airflow_provider.backends.base import LogChunk
from airflow_provider.job.serialization import to_json
from airflow_provider.job.status import JobStatus, State
from airflow_provider.lifecycle import monitor
from airflow_provider.lifecycle.history import LIVE_KEY, LiveStatus
from airflow_provider.lifecycle.log_lines import LogPosition
from airflow_provider.lifecycle.monitor import MonitorProgress
from airflow_provider.lifecycle.polling import PollResult
from airflow_provider.triggers import log_streamer, watcher
from airflow_provider.triggers.job import JobTrigger
from airflow_provider.triggers.log_streamer import (
    FIRST_TRIGGER_PROGRESS,
    TAKEOVERS_AT_ONCE,
    XCOM_KEY,
    TriggerProgress,
)

PATIENCE_SECONDS = 60
LOG = b"first\nsecond\n"
QUEUED = JobStatus(State.PENDING, "1", reason="Resources")
RUNNING = JobStatus(State.RUNNING, "1", attempt=1, has_log=True)
ENDED = JobStatus(State.SUCCEEDED, "1", attempt=1, has_log=True)
BUSY = "Job 1 is queued. The triggerer is busy, so the details come later."


class Crowd:
    """Triggers on one connection, whose XCom calls hang until `thaw` is set."""

    def __init__(self, conn_id):
        self.conn_id, self.thaw = conn_id, threading.Event()
        self.statuses, self.requests, self.lines = {}, defaultdict(list), defaultdict(list)
        self.xcoms, self.calls, self.running = {}, [], {}

    def start(self, name, status, progress=FIRST_TRIGGER_PROGRESS, **arguments):
        trigger = JobTrigger(self.conn_id, "1", f"/runs/{name}", poll_interval=0.01, **arguments)
        trigger.task_instance = SimpleNamespace(dag_id="d", run_id="r", task_id=name, map_index=-1, task=None)
        trigger._log = SimpleNamespace(info=lambda _, line: self.lines[name].append(line))
        self.statuses[name], self.xcoms[name, XCOM_KEY] = status, to_json(progress)
        self.running[name] = asyncio.ensure_future(anext(trigger.run()))

    def get(self, key, task_id, **_):
        self.thaw.wait(PATIENCE_SECONDS)
        self.calls.append(task_id)
        return self.xcoms.get((task_id, key))

    def set(self, key, value, task_id, **_):
        self.calls.append(task_id)
        self.xcoms[task_id, key] = value

    async def poll(self, request, _):
        await asyncio.sleep(0.005)
        status = self.statuses[request.job.name]
        self.requests[request.job.name].append(request)
        has_chunk = status.has_log and request.log_offset is not None
        return PollResult(status, LogChunk(LOG[request.log_offset :], len(LOG)) if has_chunk else None)

    def run(self, scenario):
        async def beside_the_first():
            for number in range(TAKEOVERS_AT_ONCE):
                self.start(f"early{number}", QUEUED)
            await until(lambda: self.backlog == TAKEOVERS_AT_ONCE)
            try:
                await scenario()
            finally:
                self.thaw.set()

        asyncio.run(beside_the_first())

    async def several_more_polls(self, name):
        polls = len(self.requests[name])
        await until(lambda: len(self.requests[name]) > polls + 3)

    @property
    def backlog(self):
        return watcher.executors_of(self.conn_id).startup.backlog


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def crowd(request, monkeypatch):
    crowd = Crowd(request.node.name)
    monkeypatch.setattr(XCom, "get_one", crowd.get)
    monkeypatch.setattr(XCom, "set", crowd.set)
    monkeypatch.setattr(watcher.ConnectionWatcher, "poll", crowd.poll)
    monkeypatch.setattr(watcher.WriteRateLimiter, "take", lambda *_: False)
    # A round that is late on a busy machine would add a call.
    monkeypatch.setattr(log_streamer, "_LATE_SECONDS", 10 * PATIENCE_SECONDS)
    return crowd


def test_a_running_job_goes_before_a_queued_one_and_both_end_up_on_their_pages(crowd):
    async def scenario():
        crowd.start("queued", QUEUED)
        await until(lambda: len(crowd.requests["queued"]) > 10)
        crowd.start("running", RUNNING)
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        assert crowd.lines["queued"] == [BUSY]
        crowd.thaw.set()
        await until(lambda: {("running", LIVE_KEY), ("queued", LIVE_KEY)} <= crowd.xcoms.keys())

    crowd.run(scenario)

    calls = [name for name in crowd.calls if "early" not in name]
    assert calls[:2] == ["running"] * 2
    assert sorted(calls) == ["queued"] * 4 + ["running"] * 4
    assert crowd.lines["running"] == ["Job 1 is running.", "first", "second"]
    assert crowd.lines["queued"] == [BUSY, "Job 1 is queued (Resources)."]
    for name, state in (("running", "running"), ("queued", "pending")):
        saved = crowd.xcoms[name, XCOM_KEY]
        assert crowd.xcoms[name, LIVE_KEY]["status"]["state"] == state
        assert saved["holder"] == log_streamer._TRIGGERER_ID
        assert saved["progress"]["has_run"] == (name == "running")


def test_a_page_waits_while_many_running_jobs_wait_for_their_takeover(crowd):
    async def scenario():
        crowd.thaw.set()
        crowd.start("watched", QUEUED)
        await until(lambda: ("watched", LIVE_KEY) in crowd.xcoms and not crowd.backlog)
        crowd.thaw.clear()
        for number in range(TAKEOVERS_AT_ONCE + 1):
            crowd.start(f"new{number}", RUNNING)
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        crowd.statuses["watched"] = replace(QUEUED, reason="Priority")
        await crowd.several_more_polls("watched")
        assert crowd.xcoms["watched", LIVE_KEY]["status"]["reason"] == "Resources"
        crowd.thaw.set()
        await until(lambda: crowd.xcoms["watched", LIVE_KEY]["status"]["reason"] == "Priority")

    crowd.run(scenario)


def test_in_a_crowd_a_log_is_followed_before_the_page_is_loaded_and_no_curve_is_lost(crowd, monkeypatch):
    stored = LiveStatus("job").having_read(b'{"loss": 1}\n')
    is_busy = True
    monkeypatch.setattr(log_streamer.TriggerLogStreamer, "_is_airflow_busy", property(lambda _: is_busy))

    async def scenario():
        nonlocal is_busy
        crowd.xcoms["job", LIVE_KEY] = to_json(stored)
        crowd.start("job", RUNNING)
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        crowd.thaw.set()
        await until(lambda: "second" in crowd.lines["job"])
        assert crowd.calls.count("job") == 2
        is_busy = False
        await until(
            lambda: crowd.xcoms["job", LIVE_KEY]["status"] and crowd.requests["job"][-1].metrics_offset
        )

    crowd.run(scenario)

    assert crowd.xcoms["job", LIVE_KEY]["metrics"] == to_json(stored)["metrics"]
    assert crowd.requests["job"][-1].metrics_offset == stored.current_metrics.offset


def test_a_queued_job_is_not_taken_over_while_the_page_of_a_running_one_waits(crowd, monkeypatch):
    is_busy = True
    monkeypatch.setattr(log_streamer.TriggerLogStreamer, "_is_airflow_busy", property(lambda _: is_busy))
    # Time advances by rounds, so that a round which is late on a busy machine changes nothing.
    clock = SimpleNamespace(time=time.time, monotonic=lambda: len(crowd.requests["running"]) / 1000)
    monkeypatch.setattr(log_streamer, "time", clock)

    async def scenario():
        nonlocal is_busy
        crowd.start("running", RUNNING)
        crowd.start("queued", QUEUED)
        await until(lambda: crowd.lines["queued"])
        crowd.thaw.set()
        await until(lambda: len(crowd.requests["running"]) > 60)
        assert "queued" not in crowd.calls
        is_busy = False
        await until(lambda: {("running", LIVE_KEY), ("queued", LIVE_KEY)} <= crowd.xcoms.keys())

    crowd.run(scenario)


def test_after_a_late_round_a_queued_job_is_checked_only_if_it_has_news_or_airflow_has_time(
    crowd, monkeypatch
):
    is_busy = False
    monkeypatch.setattr(log_streamer.TriggerLogStreamer, "_is_airflow_busy", property(lambda _: is_busy))

    async def scenario():
        nonlocal is_busy
        crowd.thaw.set()
        crowd.start("queued", QUEUED)
        crowd.start("running", RUNNING)
        await until(lambda: {("running", LIVE_KEY), ("queued", LIVE_KEY)} <= crowd.xcoms.keys())
        is_busy = True
        monkeypatch.setattr(log_streamer, "_LATE_SECONDS", -1)
        await crowd.several_more_polls("queued")
        crowd.calls.clear()
        await crowd.several_more_polls("queued")
        await until(lambda: "running" in crowd.calls)
        assert "queued" not in crowd.calls
        crowd.statuses["queued"] = replace(QUEUED, reason="Priority")
        await until(lambda: "Priority" in crowd.lines["queued"][-1])
        assert crowd.calls.count("queued") == 1
        is_busy = False
        await until(lambda: crowd.calls.count("queued") > 1)

    asyncio.run(scenario())


def test_a_page_that_is_written_at_once_books_no_turn_of_the_rate_limiter(crowd, monkeypatch):
    asked = []
    monkeypatch.setattr(watcher.WriteRateLimiter, "take", lambda _, writer, __: asked.append(writer))

    async def scenario():
        crowd.start("queued", QUEUED)
        await until(lambda: crowd.lines["queued"])
        crowd.thaw.set()
        await until(lambda: ("queued", LIVE_KEY) in crowd.xcoms)

    crowd.run(scenario)

    assert "queued" not in [writer.watch.job.name for writer in asked]


def test_after_a_restart_the_log_continues_where_it_was(crowd):
    progress = MonitorProgress(LogPosition(len(b"first\n")), last_news="Job 1 is running.", has_run=True)

    async def scenario():
        crowd.start("job", RUNNING, TriggerProgress("job", progress, {"dead": LogPosition()}, "dead"))
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        crowd.thaw.set()
        await until(lambda: len(crowd.requests["job"]) > 3)

    crowd.run(scenario)

    assert crowd.lines["job"] == ["second"]


@pytest.mark.parametrize("first", [QUEUED, ENDED], ids=["while it waits for its turn", "before the start"])
def test_a_job_that_ends_is_held_here_and_has_its_log_before_the_trigger_fires(crowd, first):
    async def scenario():
        crowd.start("job", first, TriggerProgress("job"))
        await until(lambda: crowd.requests["job"])
        crowd.statuses["job"] = ENDED
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        crowd.thaw.set()
        event = await asyncio.wait_for(crowd.running["job"], PATIENCE_SECONDS)
        assert event.payload["status"]["state"] == "succeeded"

    crowd.run(scenario)

    assert [line for line in crowd.lines["job"] if line != BUSY] == ["first", "second"]
    assert crowd.xcoms["job", XCOM_KEY]["holder"] == log_streamer._TRIGGERER_ID


def test_a_server_that_is_ready_at_its_takeover_has_its_log_and_its_page(crowd):
    async def scenario():
        crowd.start("server", replace(RUNNING, serves_at="n1:8000"), until_ready=True)
        await until(lambda: crowd.backlog > TAKEOVERS_AT_ONCE)
        crowd.thaw.set()
        await asyncio.wait_for(crowd.running["server"], PATIENCE_SECONDS)

    crowd.run(scenario)

    assert crowd.lines["server"] == ["Job 1 is running.", "first", "second"]
    assert crowd.xcoms["server", LIVE_KEY]["status"]["state"] == "running"


def test_an_outage_that_also_hides_the_xcoms_does_not_crash_the_trigger(crowd, monkeypatch):
    failed_reads = []

    def get_nothing(key, **_):
        failed_reads.append(key)
        raise OSError("The object store does not answer.")

    async def poll_in_vain(*_):
        await asyncio.sleep(0.005)
        return PollResult(ENDED) if failed_reads else PollResult(error="The cluster does not answer.")

    async def scenario():
        crowd.thaw.set()
        crowd.start("job", RUNNING)
        await until(lambda: ("job", LIVE_KEY) in crowd.xcoms)
        monkeypatch.setattr(XCom, "get_one", get_nothing)
        monkeypatch.setattr(watcher.ConnectionWatcher, "poll", poll_in_vain)
        return await asyncio.wait_for(crowd.running["job"], PATIENCE_SECONDS)

    monkeypatch.setattr(monitor, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(watcher.WriteRateLimiter, "take", lambda *_: True)

    assert asyncio.run(scenario()).payload["status"]["state"] == "succeeded"
    assert failed_reads == [XCOM_KEY]
