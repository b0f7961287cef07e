"""From a job's result to what its function returned."""

from typing import Any

from airflow_provider.job.errors import PermanentError
from airflow_provider.job.result import JobResult

# run_function.py writes this key in place of a value that is not JSON.
_COMPLAINT = "gpujobs_cannot_return"
_LEFT_OUT = "JOB_RESULT_FILE was left out: "


def returned_value(name: str, job: JobResult) -> Any:
    """For an array, a list with None for each element that failed."""
    check_returned(name, job)
    if "elements" in job:
        return [each["result"] if each["state"] == "succeeded" else None for each in job["elements"]]
    return job["result"]


def check_returned(name: str, job: JobResult) -> None:
    """A retry would repeat all the work, and lose its value in the same way."""
    for each in (job, *job.get("elements", ())):
        if cause := _cause(each):
            raise PermanentError(f"{name}() ran to its end, but its return value cannot travel: {cause}.")


def _cause(job: JobResult) -> str | None:
    if isinstance(job["result"], dict) and _COMPLAINT in job["result"]:
        return str(job["result"][_COMPLAINT])
    if job["state"] == "succeeded" and job["reason"].startswith(_LEFT_OUT):
        return job["reason"].removeprefix(_LEFT_OUT)
    return None
