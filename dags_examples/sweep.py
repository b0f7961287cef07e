"""Try several learning rates, each as a job of its own, and pick the best."""

from airflow.sdk import dag, task

from airflow_provider import LocalCode


@dag
def sweep():
    @task.gpu_job(conn_id="training", code=LocalCode("light"), time_limit="10m", poll_interval="2s")
    def trial(lr, steps):
        from train import descend

        slope = 0.0
        for _ in range(steps):
            slope, loss = descend(slope, lr)
        return {"lr": lr, "loss": loss}

    @task
    def best(trials):
        return min(trials, key=lambda trial: trial["loss"])

    best(trial.partial(steps=20).expand(lr=[0.01, 0.5, 5.0]))


sweep()
