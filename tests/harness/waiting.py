"""Wait for a condition instead of sleeping."""

import itertools
import time


def wait_until(predicate, timeout=60, *, interval=0.2, explain=None):
    """Return the predicate's first true value. `explain()` gives the text of the time-out."""
    __tracebackhide__ = True
    deadline, pauses = time.monotonic() + timeout, growing(interval)
    while not (value := predicate()):
        if time.monotonic() > deadline:
            detail = explain() if explain else predicate
            raise TimeoutError(f"Gave up after {timeout} s: {detail}")
        time.sleep(next(pauses))
    return value


def growing(first):
    """Most looks start processes, and those of a long wait would take the CPU from what is awaited."""
    return (min(first * 1.2 ** min(count, 30), max(first, 1)) for count in itertools.count())
