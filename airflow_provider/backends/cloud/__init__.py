"""What the clouds have in common: jobs as workloads, a shared volume, and a log as the only way back."""
