"""Airflow may drop `on_kill`, so a trigger also acts on the cancel that precedes it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider.triggers.job import JobTrigger


class Counting(JobTrigger):
    kills = 0

    async def _follow(self):
        await asyncio.Event().wait()

    async def _cancel_unless_moved(self):
        self.kills += 1


@pytest.mark.parametrize(
    ("message", "time_left", "calls_on_kill", "kills"),
    [
        pytest.param("user-action", 60, False, 1, id="on_kill is dropped"),
        pytest.param("user-action", 60, True, 1, id="on_kill comes too"),
        pytest.param(None, 60, False, 0, id="the triggerer shuts down"),
        pytest.param("user-action", -60, False, 0, id="the deferral timed out"),
    ],
)
def test_only_a_kill_cancels_the_job_and_only_once(message, time_left, calls_on_kill, kills):
    trigger = Counting("cluster", "1", "/runs/a", owns_job=True)
    trigger.timeout_after = datetime.now(UTC) + timedelta(seconds=time_left)

    async def cancel_it():
        running = asyncio.ensure_future(anext(trigger.run()))
        await asyncio.sleep(0.01)
        running.cancel(message)
        await asyncio.wait([running])
        if calls_on_kill:
            await trigger.on_kill()
        await asyncio.sleep(0.01)

    asyncio.run(cancel_it())

    assert trigger.kills == kills
