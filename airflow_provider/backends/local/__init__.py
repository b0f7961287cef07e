"""Jobs as detached processes on this machine."""
