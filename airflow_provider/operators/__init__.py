"""The operators: thin Airflow faces of the lifecycle."""
