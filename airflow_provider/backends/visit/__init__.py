"""The way into a running job, for a shell or a dev space."""
