"""Stop processes for a while, as a paused virtual machine or a network partition would."""

from contextlib import contextmanager, suppress

import psutil


@contextmanager
def frozen(processes):
    try:
        for process in processes:
            process.suspend()
        yield processes
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
