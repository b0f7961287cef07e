"""Keep Python's garbage collector from stalling the triggerer.

A round over many jobs makes enough objects to set off full collections. Each would walk all that Airflow has
imported, with the event loop stopped, and copy the memory that the process shares with its supervisor.
"""

import gc
from functools import cache


@cache
def exempt_loaded_objects() -> None:
    """Once, as Airflow does in its executor and DAG processor. What is made later is collected as ever."""
    gc.freeze()
