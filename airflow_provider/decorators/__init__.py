"""Run a Python function as a job."""
