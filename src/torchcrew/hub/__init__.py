"""The process that owns a job, and each run of it."""
