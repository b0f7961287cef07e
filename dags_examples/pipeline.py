"""Every night: prepare data, fine-tune across a time limit, evaluate, and publish the model as an asset."""

from airflow.sdk import Asset, dag, task


@task.gpu_job
def prepare(run_id):
    import json
    import os
    import random
    from pathlib import Path

    random.seed(run_id)
    points = [(x / 500, random.gauss(3 * x / 500, 0.1)) for x in range(-500, 500)]
    data = Path(os.environ["JOB_CHECKPOINT_DIR"], "points.json")
    data.write_text(json.dumps({"train": points[::2], "test": points[1::2]}))
    return data


# The stop signal comes 15 seconds in, so that you can watch a resume. A real job might have "4h" and "5m".
@task.gpu_job(time_limit="1m", stop_grace="45s", max_resumes=5)
def finetune(data, steps=100):
    import json
    import os
    import signal
    import time
    from pathlib import Path

    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    points = json.loads(Path(data).read_text())["train"]
    model = Path(os.environ["JOB_CHECKPOINT_DIR"], "model.json")
    step, slope = json.loads(model.read_text()) if model.exists() else (0, 0.0)
    print(f"Starting at step {step}")
    while step < steps and not signals:
        time.sleep(0.2)
        step, slope = step + 1, slope - 0.1 * sum((slope * x - y) * x for x, y in points) / len(points)
        loss = sum((slope * x - y) ** 2 for x, y in points) / len(points)
        with Path(os.environ["JOB_METRICS_FILE"]).open("a") as metrics:
            print(json.dumps({"step": step, "loss": loss}), file=metrics)
    model.write_text(json.dumps([step, slope]))
    if step == steps:
        Path(os.environ["JOB_DONE_FILE"]).touch()
    return model


# Only a task that succeeds publishes. The event carries the job's result, with this return value in it.
@task.gpu_job(outlets=[Asset("tuned_model")])
def evaluate_and_publish(data, model):
    import json
    from pathlib import Path

    points = json.loads(Path(data).read_text())["test"]
    _, slope = json.loads(Path(model).read_text())
    loss = sum((slope * x - y) ** 2 for x, y in points) / len(points)
    if loss > 0.1:
        raise ValueError(f"A loss of {loss:.3f} is too high to publish.")
    return {"model": model, "loss": loss}


@dag(schedule="@daily", default_args={"conn_id": "training", "time_limit": "10m", "poll_interval": "2s"})
def pipeline():
    data = prepare()
    evaluate_and_publish(data, finetune(data))


pipeline()
