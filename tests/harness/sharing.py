"""One service for all xdist workers: the first to need it starts it, and the controller closes it."""

import pickle
import shutil

from harness.machine import locked


def shared(directory, service_class):
    record = directory / f"{service_class.__name__}.pickle"
    with locked(record.with_suffix(".lock")):
        if not record.exists():
            record.write_bytes(pickle.dumps(service_class().start()))
        return pickle.loads(record.read_bytes())


def close_shared(directory):
    for record in directory.glob("*.pickle"):
        pickle.loads(record.read_bytes()).close()
    shutil.rmtree(directory)
