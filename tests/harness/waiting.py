"""Wait for a condition instead of sleeping."""

import time


def wait_until(predicate, timeout=60, *, interval=0.2, explain=None):
    """Return the predicate's first true value. `explain()` gives the text of the time-out."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            detail = explain() if explain else predicate
            raise TimeoutError(f"Gave up after {timeout} s: {detail}")
        time.sleep(interval)
    return value
