"""What a job is. Pure values: no Airflow and no I/O."""
