"""Hold what Airflow shows against what Slurm and the jobs recorded."""

from chaos.workload import TASK

STARTS = {"succeeds": 1, "fails once": 2, "is marked failed": 1, "is cleared": 2}
SUCCEEDING = ("succeeds", "fails once", "is cleared")


def is_doubled(element, root_dir, run):
    allowed = STARTS.get(element.plan) or run.try_number(TASK, element.index)
    return bool(element.files(root_dir, "overlaps")) or len(element.files(root_dir, "starts")) > allowed


def is_misreported(element, recorded_jobs, run):
    own = [job for job in recorded_jobs if job.name.startswith(f"{TASK}.{element.index}-")]
    completed = [int(job.id) for job in own if job.state == "COMPLETED"]
    if element.plan not in SUCCEEDING:
        return run.state(TASK, element.index) != "failed" or bool(completed)
    if run.state(TASK, element.index) != "success" or len(completed) != 1:
        return True
    return run.xcom(TASK, map_index=element.index)["result"] != [element.index, *completed]
