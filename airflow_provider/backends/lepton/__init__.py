"""Run jobs on DGX Cloud Lepton."""
