"""Which backend serves which type of connection. A backend is a folder here with a `connection.py`."""

from importlib.resources import files

LOCAL_TYPE = "gpujobs_local"

# Any other folder serves the type of its own name.
_TYPES = {"slurm": ("slurm", "ssh"), "local": (LOCAL_TYPE,)}

BACKENDS = sorted(each.name for each in files(__package__).iterdir() if (each / "connection.py").is_file())
BACKEND_FOR_TYPE = {conn_type: name for name in BACKENDS for conn_type in _TYPES.get(name, (name,))}
TYPE_FOR_BACKEND = {name: _TYPES.get(name, (name,))[0] for name in BACKENDS}
