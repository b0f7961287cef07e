"""One module for each command, with a click command named `command`. They import the rest when they run."""
