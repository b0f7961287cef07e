"""`make chaos`: many tasks under seeded faults, judged by what Slurm and the jobs recorded."""
