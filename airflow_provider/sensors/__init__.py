"""Wait for a job that another task, or a person, submitted."""
