"""Follow one job from a trigger, and copy its log into the task's."""

import asyncio
import secrets
import time
from dataclasses import replace

from airflow.triggers.base import BaseTrigger

from airflow_provider.hooks.live_board import LiveBoard
from airflow_provider.job.status import Cancellation
from airflow_provider.lifecycle.follower import Follower
from airflow_provider.lifecycle.steps import Ending, Watch
from airflow_provider.triggers.asking import ask
from airflow_provider.triggers.bookmark import Bookmark, load_bookmark, save_bookmark
from airflow_provider.triggers.watcher import watcher_for

_LINES_BETWEEN_YIELDS = 50
# Airflow leaves a trigger's `triggerer_job_id` empty. A triggerer runs all its triggers in one process.
_TRIGGERER = secrets.token_hex(8)
# A round that is this late may have been frozen for so long that Airflow moved the trigger.
_LATE_SECONDS = 5
# Airflow ends a trigger that it moved well within this time.
_MOVED_WAIT_SECONDS = 30


class Relay:
    def __init__(self, trigger: BaseTrigger, watch: Watch) -> None:
        self._trigger = trigger
        self._board = LiveBoard(trigger.task_instance)
        self.watch = watch
        self.bookmark = Bookmark(watch.job.name)

    async def follow(self) -> Ending:
        await self._save((await self._load()).opened_by(_TRIGGERER))
        watch, follower = self.watch, await self._follower()
        last_round = time.time()
        while not follower.ending:
            sight = await watcher_for(watch.conn_id).see(follower.probe, watch.poll_interval)
            is_late, last_round = time.time() - last_round > watch.poll_interval + _LATE_SECONDS, time.time()
            if is_late and (await self._load()).holder not in (None, _TRIGGERER):
                await self._stand_back()
                follower = await self._follower()
                continue
            await self._say(follower.see(sight, time.time()))
            if live := follower.take_news(time.time()):
                await ask(self._board.post, live)
            if follower.progress != self.bookmark.progress:
                await self._save(replace(self.bookmark, progress=follower.progress))
        return replace(follower.ending, erasable_from=self.bookmark.first_shown_by.get(_TRIGGERER))

    async def post_cancel(self, cancellation: Cancellation) -> None:
        """No worker comes back to a task that was marked."""
        await ask(self._board.post_cancel, self.watch.job.name, cancellation.reason)

    async def _follower(self) -> Follower:
        live = await ask(self._board.load, self.watch.job.name) if self.watch.relay_log else None
        return Follower(self.watch, self.bookmark.progress, live)

    async def is_held_here(self) -> bool:
        return (await self._load()).holder == _TRIGGERER

    async def _stand_back(self) -> None:
        """Another triggerer relays the log. If this trigger lives on, Airflow has given the job back."""
        await asyncio.sleep(_MOVED_WAIT_SECONDS)
        await self._save(replace(await self._load(), holder=_TRIGGERER))

    async def _load(self) -> Bookmark:
        return await ask(load_bookmark, self._trigger.task_instance, self.watch.job.name)

    async def _save(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        await ask(save_bookmark, self._trigger.task_instance, bookmark)

    async def _say(self, lines: list[str]) -> None:
        for count, line in enumerate(lines, 1):
            self._trigger.log.info("%s", line)
            if count % _LINES_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
