"""What a task might have recorded for the job page."""

from airflow_provider.job.status import JobStatus, Span, State
from airflow_provider.lifecycle.history import PastJob

NOON = 1_800_000_000


def past_job(name="job-a", state=State.SUCCEEDED, *, status=None, **changes):
    """It waited a minute, and then ran for an hour on 8 GPUs."""
    span = Span(NOON + 60, None if state.is_live else NOON + 3660)
    told = {
        "job_id": "41",
        "nodes": "n[1-2]",
        "gpus": 8,
        "gpu_hours": 8.0,
        "spans": (span,),
        **(status or {}),
    }
    fields = {
        "run_dir": f"/data/runs/{name}",
        "job_id": "41",
        "conn_id": "training",
        "try_number": 1,
        "resume": 0,
        "submitted_at": NOON,
        "seen_at": NOON + 3660,
    }
    return PastJob(name=name, status=JobStatus(state, **told), **(fields | changes))
