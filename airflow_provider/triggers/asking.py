"""Put questions to Airflow from a trigger, on threads of our own.

Airflow logs through the loop's default threads before it calls any trigger's `on_kill`, and drops that call
if the line takes a second. So our questions must not hold those threads.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")

# The triggerer answers one at a time, and its own messages queue behind ours.
_THREADS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="gpujobs-ask")


async def ask(question: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(
        _THREADS, copy_context().run, lambda: question(*arguments)
    )
