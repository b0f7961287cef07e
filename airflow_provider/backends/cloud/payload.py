"""Bytes as a workload's variables. Neither cloud has an upload call, and both rewrite quotes in a command."""

import base64
from collections.abc import Mapping
from itertools import count, takewhile

# Run:ai takes 10,000 characters in a value.
VALUE_CHARACTERS = 9_000
DATA = "GPUJOBS_DATA_"
SCRIPT = "GPUJOBS_SCRIPT"

# The outer shell must become the script, to be the process that gets the pod's signals.
BASH_COMMAND = ("bash", "-c", f"source <(echo ${SCRIPT} | base64 -d)")
SH_COMMAND = ("sh", "-c", f"echo ${SCRIPT} | base64 -d | sh")
# For any POSIX shell: prints the data.
READ_DATA = f"""read_data() {{
    i=0
    while eval "piece=\\${{{DATA}$i-}}" && [ -n "$piece" ]; do
        echo "$piece"
        i=$((i + 1))
    done | base64 -d
}}"""


def encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def data_of(variables: Mapping[str, str]) -> bytes:
    return base64.b64decode("".join(takewhile(bool, (variables.get(f"{DATA}{i}", "") for i in count()))))


def variables(script: str, data: bytes = b"") -> dict[str, str]:
    text = encode(data)
    pieces = (text[start : start + VALUE_CHARACTERS] for start in range(0, len(text), VALUE_CHARACTERS))
    return {SCRIPT: encode(script.encode()), **{f"{DATA}{i}": piece for i, piece in enumerate(pieces)}}
