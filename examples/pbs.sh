#!/bin/bash
#PBS -N digits
#PBS -l select=2
#PBS -l place=scatter
#PBS -l walltime=00:15:00
#PBS -j oe
#PBS -V
#
# Submit it from the repository's root, in the environment where torchcrew is installed:
#
#     qsub examples/pbs.sh
#     qsub -A myproject -l select=4:ncpus=32:ngpus=4 -v EPOCHS=40 examples/pbs.sh
#
# There is no mpiexec here: torchcrew reads PBS_NODEFILE, and starts a rank for each GPU on those
# nodes, or else one on each node. If it is cut short, the next submission resumes the run.

cd "${PBS_O_WORKDIR:-.}" || exit # PBS starts a job in the home directory.
exec torchcrew launch examples/digits.py --epochs "${EPOCHS:-10}"
