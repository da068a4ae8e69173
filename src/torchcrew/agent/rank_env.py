"""The environment that a rank starts with."""

import os
from collections.abc import Mapping

from torchcrew.cluster.environment import (
    bootstrap_variables,
    host_specific,
    oneccl_without_mpi,
    place_variables,
)
from torchcrew.cluster.wrapping import WRAPPED
from torchcrew.errors import UsageError
from torchcrew.protocol.messages import Start
from torchcrew.protocol.spec import RunSpec, SetupChanges
from torchcrew.system.network import interface_towards, using_interface
from torchcrew.system.resources import usable_cpus


def on_host(caller: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment as another host should see it.

    In a container, the image's variables fill the gaps, and its search paths stand.
    """
    image = own if WRAPPED in own else {}
    return {
        **{name: value for name, value in image.items() if name != WRAPPED},
        **{name: value for name, value in caller.items() if not host_specific(name)},
        **bootstrap_variables(image),
        **{name: value for name, value in own.items() if host_specific(name)},
    }


def after_setup(env: Mapping[str, str], changes: SetupChanges) -> dict[str, str]:
    """Repeat what a job's setup lines did. What they added to a path is added to the caller's."""
    result = dict(env)
    for name, (before, after) in changes.items():
        old, new = os.fsdecode(before or b""), os.fsdecode(after)
        extended = old and name in env and f":{old}:" in f":{new}:"
        result[name] = new.replace(old, env[name], 1) if extended else new
    return result


def shared_by_ranks(
    spec: RunSpec, start: Start, env: Mapping[str, str]
) -> tuple[dict[str, str], int]:
    """What this host's ranks share, and their thread count. That is 0 if the user chose it."""
    env = dict(env)
    if spec.interface:
        env |= using_interface(spec.interface)
    elif not env.get("GLOO_SOCKET_IFNAME") and (interface := interface_towards(start.master_addr)):
        # Left alone, Gloo advertises whatever the host's name resolves to, if it resolves at all.
        env["GLOO_SOCKET_IFNAME"] = interface
    threads = 0 if env.get("OMP_NUM_THREADS") else max(1, _job_cpus(env, start.cpus) // start.count)
    if threads:
        env["OMP_NUM_THREADS"] = str(threads)
    if spec.command.kind == "program":
        env.setdefault("PYTHONUNBUFFERED", "1")
    return env, threads


def _job_cpus(env: Mapping[str, str], held: int) -> int:
    """PBS often shares a host between jobs without confining them, and only tells their share."""
    # NCPUS counts only the first of the chunks on a host.
    share = str(held or env.get("NCPUS", "")) if env.get("PBS_JOBID") else ""
    return min(usable_cpus(), int(share)) if share.isdecimal() else usable_cpus()


def torchrun_variables(
    spec: RunSpec, start: Start, local_rank: int, env: Mapping[str, str], error_file: str
) -> dict[str, str]:
    rank = start.first_rank + local_rank
    place = place_variables(
        rank=rank,
        size=start.world_size,
        local_rank=local_rank,
        local_size=start.count,
        node_rank=start.node_rank,
        nodes=start.nodes,
    )
    variables = {
        **place,
        "ROLE_NAME": spec.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": start.world_size,
        "MASTER_ADDR": start.master_addr,
        "MASTER_PORT": start.master_port,
        "TORCHELASTIC_RUN_ID": spec.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.attempt,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        "TORCHCREW_RUN_ID": spec.run_id,
    }
    if any(name.startswith("CCL_") for name in env):
        variables.update(oneccl_without_mpi(env, local_rank, start.count))
    if spec.virtual_local_rank:
        variables.update(LOCAL_RANK=0, CUDA_VISIBLE_DEVICES=_own_gpu(env, local_rank))
    return {name: str(value) for name, value in variables.items()}


def _own_gpu(env: Mapping[str, str], local_rank: int) -> str:
    mask = env.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return str(local_rank)
    visible = mask.split(",")
    if local_rank >= len(visible):
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each rank, but CUDA_VISIBLE_DEVICES={mask} "
            f"has none for local rank {local_rank}; start fewer ranks"
        )
    return visible[local_rank].strip()
