"""Defaults for jobs, from a file or an object. Nothing here knows of Airflow."""
