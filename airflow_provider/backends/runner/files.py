"""The files that a new run directory starts with."""

import io
import json
import logging
import tarfile
from collections.abc import Mapping

from pydantic import ValidationError

from airflow_provider.backends.base import Submission
from airflow_provider.backends.runner.render import command_script, task_script
from airflow_provider.job.layout import RunInfo
from airflow_provider.job.stored import from_json, to_json

log = logging.getLogger(__name__)

_PRIVATE = ("secrets.sh",)


def run_files(submission: Submission, job_script: str) -> dict[str, str]:
    spec = submission.spec
    return {
        "run.json": json.dumps(to_json(submission.info)) + "\n",
        "job.sh": job_script,
        "task.sh": task_script(spec),
        "command.sh": command_script(spec),
        # Made now, so that no machine remembers them as missing.
        "job.log": "",
        "state/record": "",
        **{f"configs/{name}": text for name, text in spec.configs.items()},
    }


def show_scripts(submission: Submission, files: Mapping[str, str]) -> None:
    log.info("::group::The job's scripts, in %s", submission.run_dir)
    for name in ("command.sh", "job.sh"):
        log.info("%s:\n%s", name, files[name].encode(errors="replace").decode())
    log.info("::endgroup::")


def archive(files: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT, compresslevel=1) as tar:
        for name, text in files.items():
            data = text.encode(errors="surrogateescape")
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mode = 0o600 if name in _PRIVATE else 0o644
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def parse_info(text: bytes) -> RunInfo | None:
    """`None` for a directory that is not a whole run."""
    try:
        return from_json(RunInfo, json.loads(text))
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError):
        return None
