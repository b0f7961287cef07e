"""The states of an Airflow task instance, by what they mean for its job."""

WORKING = ("running", "deferred")
WAITING = ("scheduled", "queued")
# A try is at work on the task's job, or will come to adopt or replace it.
# Airflow reschedules any task, a resuming one too, whose worker cannot find the DAG.
ONGOING = (*WORKING, *WAITING, "up_for_retry", "up_for_reschedule")
FINAL = ("success", "failed", "skipped", "upstream_failed", "removed")
