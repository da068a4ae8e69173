"""The launches that have no hub: those that torchrun takes over, and --direct."""

import os
import sys
from collections.abc import Mapping

from torchcrew.client.options.launch import OUR_OPTIONS, LaunchOptions
from torchcrew.cluster.hosts import Host
from torchcrew.cluster.launchers import find_launcher, launched
from torchcrew.cluster.layout import HostResources, rank_counts
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import HubConfig, RunSpec, unpack
from torchcrew.system.network import using_interface
from torchcrew.system.processes import our_python

_TORCHRUN_ONLY = (
    *("logs_specs", "event_log_handler", "numa_binding"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
)
_NEED_A_HUB = (
    *("prefix", "preload", "stall_after", "stall_timeout", "post_mortem", "max_restarts"),
    *("log_dir", "redirects", "tee", "local_ranks_filter", "shutdown_timeout"),
    *("signals_to_handle", "virtual_local_rank", "role", "rdzv_id"),
)


def needs_torchrun(options: LaunchOptions) -> str:
    """Why only torchrun can do this launch, or else an empty string."""
    if flags := options.given(_TORCHRUN_ONLY):
        return f"{flags[0]} is torchrun's own"
    if options.nnodes and options.node_count is None:
        return f"--nnodes {options.nnodes} is elastic"
    if options.rdzv_backend not in (None, "static", "c10d"):
        return f"--rdzv-backend {options.rdzv_backend} is torchrun's own"
    if (options.node_count or 1) == 1:
        if options.node_rank:
            raise UsageError(f"--node-rank {options.node_rank} needs --nnodes, for the host count")
        return ""
    ours_to_place = options.given(("hosts", "hostfile", "starter", "direct"))
    per_host = options.given(
        ("node_rank",) if ours_to_place else ("node_rank", "rdzv_endpoint", "master_addr")
    )
    return f"{per_host[0]} means one launcher on each host" if per_host else ""


def torchrun_command(options: LaunchOptions, spec: RunSpec, reason: str) -> list[str]:
    options = options.without("dry_run", "module", "no_python", "run_path")
    if ours := options.given(OUR_OPTIONS):
        raise UsageError(f"{reason}, so torchrun would take over, and it has no {ours[0]}")
    # After --, torchrun leaves alone the script's flags that look like the start of its own.
    program = ["--no-python", "--", *spec.command.words()]
    return [sys.executable, "-m", "torch.distributed.run", *options.flags(), *program]


def refuse_one_launch_per_task(options: LaunchOptions, env: Mapping[str, str]) -> None:
    launcher = find_launcher(env)
    meant = options.standalone or options.node_count == 1
    if launcher and launcher.rank != "RANK" and launched(env) and not meant:
        raise UsageError(
            f"{launcher.name} has started several copies of this launch, and each would use "
            "every host. Run torchcrew launch once, with nothing before it, or add --standalone "
            "for a separate run in each task"
        )


def direct_command(
    options: LaunchOptions, spec: RunSpec, config: HubConfig
) -> tuple[list[str], dict[str, str]]:
    """The srun or mpiexec command with a task for each rank, and its environment."""
    from torchcrew.schedulers.starters import direct_start

    if flags := options.given(_NEED_A_HUB):
        raise UsageError(f"{flags[0]} needs the hub that --direct does without; drop one of them")
    env = unpack(spec.env)
    gpus = _job_gpus(env)
    if isinstance(spec.layout.per_host, str) and not gpus:
        raise UsageError("--direct cannot look at the hosts first; give --nproc-per-node a number")
    offers = [HostResources(host.name, host.slots, "cuda", gpus) for host in config.hosts]
    counts = rank_counts(spec.layout, offers, slots_first=config.slots_first)
    hosts = [Host(host.name, count) for host, count in zip(config.hosts, counts, strict=True)]
    env["MASTER_ADDR"] = spec.master_addr or hosts[0].name.rpartition("@")[2]
    # Below the range from which the kernel hands out ports.
    env["MASTER_PORT"] = str(
        spec.master_port or 10000 + int.from_bytes(os.urandom(3), "big") % 10000
    )
    if spec.interface:
        env.update(using_interface(spec.interface))
    task = our_python("agent.direct", ",".join(map(str, counts)), *spec.command.words())
    assert config.starter
    start = direct_start(config.starter, hosts, task, env, spec.cwd)
    return start.argv, start.env


def _job_gpus(env: Mapping[str, str]) -> int:
    count = (env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_NODE", "")).rpartition(":")[2]
    return int(count) if count.isdecimal() else 0
