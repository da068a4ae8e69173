"""The user's side of a job: the command's engine, Job and parallelize."""
