import pytest

from torchcrew.cluster.environment import host_specific

STAY = """HOSTNAME TMPDIR SSH_AUTH_SOCK DISPLAY XDG_RUNTIME_DIR CUDA_VISIBLE_DEVICES
ZE_AFFINITY_MASK SLURM_JOB_ID SLURM_CPU_BIND SLURMD_NODENAME SRUN_CPUS_PER_TASK
PBS_NODEFILE PMI_FD PMIX_RANK
PALS_RANKID MPI_LOCALRANKID OMPI_COMM_WORLD_RANK OMPI_MCA_orte_hnp_uri OMPI_MCA_ess_base_vpid"""
TRAVEL = """PATH HOME LD_LIBRARY_PATH NCCL_DEBUG OMP_NUM_THREADS SLURM_CONF SBATCH_ACCOUNT
OMPI_MCA_btl OMPI_ALLOW_RUN_AS_ROOT PMIX_MCA_gds PBS_CONF_FILE XDG_CACHE_HOME TEMPERATURE HOSTS"""


@pytest.mark.parametrize("name", [*STAY.split(), *TRAVEL.split()])
def test_a_hosts_facts_stay_and_the_users_settings_travel(name):
    assert host_specific(name) == (name in STAY.split())
