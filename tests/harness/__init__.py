"""Real Slurm, sshd and Airflow for the tests, each on loopback in a private directory."""
