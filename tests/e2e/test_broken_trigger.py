"""A trigger that raises says nothing about its job."""

from harness.jobs import SABOTEUR, JobTask


def test_the_task_defers_again_and_gives_the_job_up_only_if_that_never_helps(airflow, cluster):
    cases = {
        "once": {"operator": "WithBrokenTrigger", "errors": 1},
        "always": {"operator": "WithBrokenTrigger", "errors": 100},
    }
    once, always = JobTask.trigger_many(airflow, cluster.connection(), cases, preamble=SABOTEUR).values()

    once.wait_until_up()
    once.let_go()

    once.wait_for("success", try_number=1)
    assert "Trigger failed" in once.log()
    once.slurm_states(cluster, ["COMPLETED"])
    always.wait_for("failed")
    assert "trigger keeps failing" in always.log()
    always.slurm_states(cluster, ["CANCELLED"])
