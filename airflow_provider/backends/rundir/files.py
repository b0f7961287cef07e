"""The files that a new run directory starts with."""

import io
import json
import tarfile

from airflow_provider.backends.base import Submission
from airflow_provider.backends.runner.render import command_script, secrets_script, task_script
from airflow_provider.job.stored import to_json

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
        **({"secrets.sh": secrets_script(submission.secret_values)} if spec.secrets else {}),
    }


def archive(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT, compresslevel=1) as tar:
        for name, text in files.items():
            data = text.encode(errors="surrogateescape")
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mode = 0o600 if name in _PRIVATE else 0o644
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
