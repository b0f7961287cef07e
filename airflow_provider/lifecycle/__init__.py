"""The one submit, adopt, resume and cancel logic, for every backend. It knows nothing of Airflow."""
