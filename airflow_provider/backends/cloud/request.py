"""From a submission to the request for its workload."""

import json
import math
import secrets
from collections.abc import Mapping

from airflow_provider.backends.base import Submission
from airflow_provider.backends.cloud import payload
from airflow_provider.backends.cloud.platform import Platform, WorkloadRequest
from airflow_provider.backends.cloud.story import marker
from airflow_provider.backends.runner.files import archive, run_files
from airflow_provider.backends.runner.render import job_script, render, supervisor_values
from airflow_provider.backends.store.scripts import CHECKOUT_CODE
from airflow_provider.job.cloud import PlatformSecret
from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.identity import JobRef
from airflow_provider.job.result import MAX_RESULT_BYTES
from airflow_provider.job.spec import JobSpec
from airflow_provider.job.stored import to_json
from airflow_provider.job.values import MEGABYTE

RUN_INFO = "GPUJOBS_RUN"
MAX_FILES_BYTES = 384 * 1024
# Kubernetes starts a container's log anew at 10 MB, and the older part can then not be read.
MAX_NARRATED_BYTES = 8 * MEGABYTE
_LONGEST_UNFINISHED_LINE_SECONDS = 30
_SECRET = "GPUJOBS_SECRET_"


def check_size(spec: JobSpec) -> None:
    texts = [*spec.configs.values(), *spec.env.values(), *spec.command, spec.setup, spec.host_setup]
    if len(archive({"all": "".join(texts)})) > MAX_FILES_BYTES:
        raise InvalidJob(
            f"configs, env and command together are above {MAX_FILES_BYTES // 1024} KB when compressed, "
            "and on a cloud they travel in the request. Ship large files with code=."
        )


def job_files(submission: Submission, platform: Platform) -> dict[str, str]:
    spec = submission.spec
    stall = spec.stall_timeout.total_seconds() / 3 if spec.stall_timeout else math.inf
    script = job_script(
        "cloud/job.sh.j2",
        submission,
        **supervisor_values(spec),
        shares_gpus=False,
        marker=marker(JobRef(submission.run_dir).name),
        node_rank=platform.node_rank,
        head_names=platform.head_names,
        checkout_code=CHECKOUT_CODE,
        secret_prefix=_SECRET,
        flush_seconds=max(1, int(min(stall, _LONGEST_UNFINISHED_LINE_SECONDS))),
        max_narrated=MAX_NARRATED_BYTES,
        max_result=MAX_RESULT_BYTES,
    )
    return run_files(submission, script)


def job_request(
    submission: Submission, files: Mapping[str, str], held: Mapping[str, PlatformSecret]
) -> WorkloadRequest:
    start = render("cloud/start.sh.j2", read_data=payload.READ_DATA, data=payload.DATA, script=payload.SCRIPT)
    return WorkloadRequest(
        name=JobRef(submission.run_dir).name,
        image=str(submission.spec.image),
        command=payload.BASH_COMMAND,
        env={
            **payload.variables(start, archive(files)),
            RUN_INFO: payload.encode(json.dumps(to_json(submission.info)).encode()),
            # Tells a restart of this workload from a duplicate of it.
            "GPUJOBS_CREATION": secrets.token_hex(8),
        },
        spec=submission.spec,
        # Under their own names, they would reach host_setup, whose output is not masked.
        secrets={f"{_SECRET}{name}": secret for name, secret in held.items()},
    )
