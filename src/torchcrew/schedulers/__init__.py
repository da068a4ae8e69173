"""What Slurm, PBS, MPI and ssh are asked to run, and how their answers are read."""
