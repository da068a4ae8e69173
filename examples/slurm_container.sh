#!/bin/bash
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:15:00
#SBATCH --signal=USR1@60
#
# Submit it from the repository's root, with an image that holds torchcrew[examples]:
#
#     sbatch examples/slurm_container.sh train.sif
#     APPTAINER_NV=1 sbatch --gpus-per-node=4 examples/slurm_container.sh train.sif --epochs 40
#
# srun starts one launcher on each node, inside the image, and they join into one run. The hosts
# need no Python, and the image needs no srun. With Pyxis, the last line becomes:
#
#     srun --container-image="$image" --container-mounts="$PWD:$PWD" --container-workdir="$PWD" \
#         torchcrew launch examples/digits.py "$@"

image=${1:?name the image, as in: sbatch examples/slurm_container.sh train.sif}
shift
srun apptainer exec "$image" torchcrew launch examples/digits.py "$@"
