"""From a source of code to a snapshot: its exact files, named by one digest."""
