"""Containers on Slurm and on this machine."""
