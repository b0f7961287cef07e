"""Jobs of unlike parts, as task groups."""
