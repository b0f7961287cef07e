"""`job_var()`: a plain-text marker that becomes a variable of the running job."""

import difflib
import re
import secrets
import shlex

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_line, parse_text

JOB_VARIABLES = (
    "JOB_RUN_DIR",
    "JOB_CODE_DIR",
    "JOB_CONFIG_DIR",
    "JOB_RESULT_FILE",
    "JOB_DONE_FILE",
    "JOB_METRICS_FILE",
    "JOB_CHECKPOINT_DIR",
    "JOB_ATTEMPT",
    "JOB_INDEX",
    "JOB_PARAMS_FILE",
    "JOB_RANK",
    "JOB_LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NNODES",
    "NODE_RANK",
    "NPROC_PER_NODE",
)
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_OPENING = "<job_var:"
_ESCAPED_OPENING = "<job_var::"
_MARKER = re.compile(rf"{_OPENING}({VARIABLE_NAME.pattern})>")
_SEAL = f"<{secrets.token_hex(16)}:"


def job_var(name: str) -> str:
    """Stand for a variable of the running job, in a list `command` or an `env` value."""
    if not isinstance(name, str) or not VARIABLE_NAME.fullmatch(name):
        raise InvalidJob(f"job_var({name!r}) needs a variable's name, such as 'JOB_CHECKPOINT_DIR'.")
    near = difflib.get_close_matches(name.upper(), JOB_VARIABLES, n=1, cutoff=0.9)
    if near and near[0] != name:
        raise InvalidJob(f"job_var({name!r}) is not a job variable. Did you mean {near[0]!r}?")
    return f"{_OPENING}{name}>"


def member_variable(kind: str, member: str) -> str:
    """`kind` is HOST, HOSTS or PORT."""
    return f"JOB_{kind}_{member.upper().replace('-', '_')}"


def marked_names(text: str) -> list[str]:
    return _MARKER.findall(text)


def seal(text: str) -> str:
    """Hide the markers that the DAG's author wrote, before outside text is rendered in."""
    return _MARKER.sub(rf"{_SEAL}\1>", text)


def unseal(text: str) -> str:
    """Disarm whatever looks like a marker after rendering, and bring back the author's."""
    return text.replace(_OPENING, _ESCAPED_OPENING).replace(_SEAL, _OPENING)


def without_markers(field: str, text: str) -> str:
    """The plain text of a field that expands nothing. Refuses `job_var()` there."""
    if marker := _MARKER.search(text):
        raise InvalidJob(
            f"{field} cannot hold job_var({marker[1]!r}), which works in a list command and in env values. "
            f'In shell text, write "${marker[1]}".'
        )
    return _disarmed(text)


def parse_plain_line(field: str, value: object) -> str:
    return without_markers(field, parse_line(field, value))


def parse_path(field: str, value: object) -> str:
    path = parse_plain_line(field, parse_text(field, value).strip())
    if re.search(r"(^|/)\$[A-Za-z_{]|^~[^/]", path):
        raise InvalidJob(f"{field} is not expanded. Write {path!r} in full, or start with ~/.")
    return path


def _disarmed(text: str) -> str:
    return text.replace(_ESCAPED_OPENING, _OPENING)


def shell_word(text: str) -> str:
    """One shell word that gives `text` byte for byte, with only its markers expanded."""
    pieces = _MARKER.split(text)
    word = "".join(
        f'"${{{piece}?is not set in this job}}"' if index % 2 else shlex.quote(_disarmed(piece))
        for index, piece in enumerate(pieces)
        if piece
    )
    return word or "''"
