"""The shell scripts that run inside a job, on every backend."""
