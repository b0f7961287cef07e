def get_provider_info() -> dict[str, str]:
    return {"package-name": "airflow-provider-gpu-jobs", "name": "GPU Jobs", "description": "GPU jobs."}
