"""Make blocking calls to Airflow from a trigger, on threads of our own.

Airflow logs through the loop's default threads before it calls any trigger's `on_kill`, and drops that call
if the line takes a second. So our calls must not hold those threads.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

T = TypeVar("T")


class Lane:
    """One call at a time, in order: Airflow answers them singly, and its own messages queue behind ours."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="gpujobs-lane")

    async def run(self, call: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, copy_context().run, lambda: call(*arguments)
        )


@dataclass(frozen=True)
class Lanes:
    # Newcomers come in crowds, and must not stand before the news of jobs that are already followed.
    arrivals: Lane
    xcom: Lane
    # A log call blocks for as long as the triggerer is behind with writing earlier lines.
    log: Lane


@cache
def lanes_of(conn_id: str | None) -> Lanes:
    """Each connection has its own, so that a crowd of triggers on one does not stand before another's."""
    return Lanes(Lane(), Lane(), Lane())
