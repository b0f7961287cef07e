"""Where jobs run. Synchronous, and free of Airflow."""
