"""Evaluate each model that pipeline.py publishes, on inputs far from those that it was trained on."""

from airflow.sdk import Asset, dag, task


@dag(schedule=[Asset("tuned_model")])
def benchmark():
    @task.gpu_job(conn_id="training", time_limit="10m", poll_interval="2s")
    def extrapolate(model):
        import json
        from pathlib import Path

        _, slope = json.loads(Path(model).read_text())
        return {"model": model, "worst_error": max(abs(slope * x - 3 * x) for x in range(-10, 11))}

    extrapolate("{{ (triggering_asset_events.values() | first | last).extra.result.model }}")


benchmark()
