"""Jobs on a Slurm cluster, through a shell on its login node."""
