"""DGX Cloud, through the REST API of Run:ai."""
