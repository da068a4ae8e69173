#!/bin/bash
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:15:00
#SBATCH --signal=B:USR1@60
#
# Submit it from the repository's root, in the environment where torchcrew is installed:
#
#     sbatch examples/slurm.sh
#     sbatch --nodes=4 --gpus-per-node=4 --cpus-per-task=32 examples/slurm.sh --epochs 40
#
# There is no srun here: torchcrew finds the allocation, and starts a rank for each GPU in it, or
# else one on each node. The signal comes a minute before the time limit, and exec lets it reach
# torchcrew. The script then saves, the job ends with status 138, and the next submission resumes
# the run.

exec torchcrew launch examples/digits.py "$@"
