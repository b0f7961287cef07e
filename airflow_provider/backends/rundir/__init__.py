"""Run directories that a shell can reach: what Slurm and the local backend have in common."""
