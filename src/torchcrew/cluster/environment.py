"""Which environment variables travel to other hosts, and which belong to one host or task."""

import os
import re
from collections.abc import Mapping

JOIN_TOKEN = "TORCHCREW_JOIN_TOKEN"
END_FILE = "TORCHCREW_END_FILE"  # A launch touches this file as it ends, for `submit --wait`.
SETUP_FD = "TORCHCREW_SETUP_FD"
DEVICE_MASKS = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
# What the interpreter may need before it can be told the rest of the environment.
_BOOTSTRAP = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE"),
    "TORCHCREW_RUNTIME_DIR",
)

_SESSION = r"""
    HOST | HOSTNAME | PWD | OLDPWD | SHLVL | _ | TMP | TEMP | TMPDIR | TMUX | TMUX_PANE | STY
    | DISPLAY | WAYLAND_DISPLAY | XAUTHORITY | XDG_RUNTIME_DIR | XDG_SESSION_\w+ | SSH_\w+
    | DBUS_SESSION_BUS_ADDRESS | KRB5CCNAME | TORCHCREW_SETUP_FD | TORCHCREW_JOIN_TOKEN
    | TORCHCREW_END_FILE
"""
_SCHEDULER = r"""
    SLURMD?_\w+ | SRUN_CPUS_PER_TASK | SRUN_DEBUG | PBS_\w+ | NCPUS | SLINGSHOT_\w+
"""
# Open MPI hands a task its wiring as OMPI_MCA_ variables, beside those that the user exports.
_MPI = r"""
    PMI_\w+ | PMIX_(?!MCA_)\w+ | PALS_\w+ | MPI_LOCAL(RANKID|NRANKS) | HYDI_\w+
    | MPIR_CVAR_CH3_INTERFACE_HOSTNAME
    | OMPI_(COMM_WORLD_\w+ | UNIVERSE_SIZE | WORLD_\w+ | APP_CTX_NUM_PROCS | NUM_APP_CTX
            | FIRST_RANKS | FILE_LOCATION | COMMAND | ARGV)
    | OMPI_MCA_(ess\w* | pmix | initial_wdir | num_procs | cpu_type | shmem_RUNTIME_QUERY_hint
                | orte_(\w+_uri | \w+_session_dir | ess_\w+ | node_regex | num_nodes | app_num
                        | launch | bound_at_launch | precondition_transports | tmpdir_base))
"""
# What a user or a site sets under the same prefixes, to configure the tools themselves.
_SETTINGS = r"""
    SLURM_(CONF | CONF_SERVER | JWT | CLUSTERS | TIME_FORMAT | DEBUG_FLAGS | EXIT_\w+ | MPI_TYPE
           | ROOT | HOME | DIR)
    | PBS_(CONF_FILE | DEFAULT | SERVER | EXEC | HOME)
    | PALS_(PMI | RPC_TIMEOUT | PING_\w+ | FANOUT | TRANSFER)
"""
# The same on every host of a job. srun gives the second kind anew in each step.
_JOB = re.compile(
    r"SLURM_(JOB_?ID|JOB_(NAME|NODELIST|NUM_NODES|CPUS_PER_NODE|PARTITION|ACCOUNT|QOS|END_TIME)"
    r"|ARRAY_\w+|SUBMIT_\w+|RESTART_COUNT|GPUS|(CPUS|GPUS|TRES)_PER_\w+)"
    r"|PBS_(JOBID|JOBNAME|QUEUE|ENVIRONMENT|ARRAY_\w+|O_\w+)"
)
_JOB_OR_STEP = re.compile(r"SLURM_(NNODES|NPROCS|NTASKS\w*|TASKS_PER_NODE|MEM_PER_\w+)")
_SPECIFIC = re.compile("|".join((*DEVICE_MASKS, _SESSION, _SCHEDULER, _MPI)), re.VERBOSE)
_MPI_TASK = re.compile(_MPI, re.VERBOSE)
_SETTING = re.compile(_SETTINGS, re.VERBOSE)


def host_specific(name: str) -> bool:
    """Whether the variable's value would be wrong on another host, or in another job."""
    return bool(_SPECIFIC.fullmatch(name)) and not _SETTING.fullmatch(name)


def describes_mpi_task(name: str) -> bool:
    """Whether mpiexec set it, to tell one of its tasks where that task stands."""
    return bool(_MPI_TASK.fullmatch(name)) and not _SETTING.fullmatch(name)


def describes_job(name: str, *, in_step: bool) -> bool:
    """Whether the scheduler set it to describe the whole job, and not a host or a step of it."""
    return bool(_JOB.fullmatch(name) or (not in_step and _JOB_OR_STEP.fullmatch(name)))


def oneccl_without_mpi(env: Mapping[str, str], local_rank: int, local_size: int) -> dict[str, str]:
    """What a rank that is no MPI task needs in place of oneCCL settings that are meant for one."""
    ours = {
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_LOCAL_RANK": str(local_rank),
        "CCL_LOCAL_SIZE": str(local_size),
    }
    for name, plain in (("CCL_ATL_TRANSPORT", "ofi"), ("CCL_KVS_MODE", "pmi")):
        if env.get(name, plain) != plain:
            ours[name] = plain
    return ours


def place_variables(
    *, rank: int, size: int, local_rank: int, local_size: int, node_rank: int, nodes: int
) -> dict[str, str]:
    """A rank's numbers, in torchrun's variables."""
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": nodes,
    }
    return {name: str(number) for name, number in numbers.items()}


def portable(env: Mapping[str, str]) -> dict[str, str]:
    """The part of `env` that may travel."""
    return {name: value for name, value in env.items() if not host_specific(name)}


def bootstrap_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The few variables that go on a command line, for starters that carry no environment."""
    return {name: env[name] for name in _BOOTSTRAP if name in env}


def changes_by_setup() -> dict[str, tuple[bytes | None, bytes]]:
    """The values before and after a job's setup lines, such as `module load`, by name.

    The shell that ran the lines left the earlier values on a descriptor.
    """
    descriptor = os.environ.pop(SETUP_FD, None)
    if descriptor is None:
        return {}
    with open(int(descriptor), "rb") as file:
        before = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    return {
        os.fsdecode(name): (before.get(name), value)
        for name, value in os.environb.items()
        if before.get(name) != value and not host_specific(os.fsdecode(name))
    }
