"""From an Airflow connection to a backend."""
