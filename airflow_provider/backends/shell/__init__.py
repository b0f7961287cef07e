"""Run bash scripts on a cluster's login node, through a subprocess or over SSH."""
