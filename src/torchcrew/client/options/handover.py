"""The launches that have no hub: those that torchrun takes over, and --direct."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from torchcrew.client.options.launch import OUR_OPTIONS, LaunchOptions
from torchcrew.client.options.rendezvous import read_conf
from torchcrew.cluster.host_shares import idle_sentence, short_name
from torchcrew.cluster.hosts import Host, is_this_host
from torchcrew.cluster.launchers import launched
from torchcrew.cluster.layout import HostResources, Layout, rank_counts
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command, HubConfig, RunSpec, unpack
from torchcrew.system.network import LOOPBACK, using_interface
from torchcrew.system.processes import our_python
from torchcrew.text import say

_TORCHRUN_ONLY = (
    *("logs_specs", "event_log_handler", "numa_binding"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters"),
)
_CANNOT_COUNT = "--direct cannot look at the hosts first; give --nproc-per-node a number"
_NEED_A_HUB = (
    *("prefix", "preload", "stall_after", "stall_timeout", "post_mortem", "max_restarts"),
    *("log_dir", "redirects", "tee", "local_ranks_filter", "shutdown_timeout"),
    *("signals_to_handle", "virtual_local_rank", "role", "rdzv_id", "host_timeout"),
)


def needs_torchrun(options: LaunchOptions) -> str:
    """Why only torchrun can do this launch, or else an empty string."""
    if flags := options.given(_TORCHRUN_ONLY):
        return f"{flags[0]} is torchrun's own"
    if options.torchrun:
        return "--torchrun is given"
    if options.rdzv_backend not in (None, "static", "c10d") and not options.standalone:
        return f"--rdzv-backend {options.rdzv_backend} is torchrun's own"
    if (kind := read_conf(options.rdzv_conf).get("store_type", "tcp")) != "tcp":
        return f"--rdzv-conf store_type={kind} is torchrun's own"
    return ""


def torchrun_command(options: LaunchOptions, command: Command, reason: str) -> list[str]:
    options = options.without("torchrun", "dry_run", "module", "no_python", "run_path")
    if ours := options.given(OUR_OPTIONS):
        raise UsageError(f"{reason}, so torchrun would take over, and it has no {ours[0]}")
    # After --, torchrun leaves alone the script's flags that look like the start of its own.
    program = ["--no-python", "--", *command.words()]
    return [sys.executable, "-m", "torch.distributed.run", *options.flags(), *program]


def idle_under_torchrun(options: LaunchOptions, env: Mapping[str, str]) -> str:
    """What a torchrun of one host leaves unused of the job around it."""
    from torchcrew.schedulers.allocation import current_allocation
    from torchcrew.schedulers.batch import SCHEDULERS

    job = None
    with suppress(UsageError):  # torchrun needs no node file.
        job = current_allocation(env)
    if not job or launched(env) or (options.node_count or 1) > 1:
        return ""
    held = SCHEDULERS[job.scheduler].host_shares(job, env)
    if not (own := next((each for each in held if is_this_host(each.name, env)), None)):
        return f"this run leaves all of job {job.job_id} idle, because torchrun stays on this host"
    asked = options.nproc_per_node or 1
    ranks = asked if isinstance(asked, int) else own.gpus or 1
    here = HostResources(own.name, accelerators=None)
    return idle_sentence(held, Layout(per_host=ranks), [here], [ranks])


def check_direct(options: LaunchOptions) -> None:
    flags = options.given(_NEED_A_HUB)
    if options.min_nodes not in (None, options.node_count):
        flags.append(f"--nnodes {options.nnodes}")
    if options.direct and flags:
        raise UsageError(f"{flags[0]} needs the hub that --direct does without; drop one of them")
    if options.direct and options.nproc_per_node in ("cpu", "xpu"):
        raise UsageError(_CANNOT_COUNT)


def direct_command(
    options: LaunchOptions, spec: RunSpec, config: HubConfig
) -> tuple[list[str], dict[str, str]]:
    """The srun or mpiexec command with a task for each rank, and its environment."""
    from torchcrew.schedulers.allocation import current_allocation
    from torchcrew.schedulers.batch import SCHEDULERS
    from torchcrew.schedulers.starters import direct_start

    check_direct(options)
    env = unpack(spec.env)
    job = current_allocation(env)
    held = SCHEDULERS[job.scheduler].host_shares(job, env) if job else []
    gpus = {short_name(each.name): each.gpus for each in held}
    # Without scontrol, nothing tells how Slurm has split --gpus=N between the hosts.
    is_unknown = "SLURM_GPUS" in env and not (spec.layout.per_host or spec.layout.total)
    if (is_unknown or isinstance(spec.layout.per_host, str)) and not any(gpus.values()):
        raise UsageError(_CANNOT_COUNT)
    offers = [
        HostResources(host.name, host.slots, "cuda", gpus.get(short_name(host.name), 0))
        for host in config.hosts
    ]
    counts = rank_counts(spec.layout, offers, slots_first=config.slots_first)
    if idle := idle_sentence(held, spec.layout, offers, counts):
        say(idle)
    hosts = [Host(host.name, count) for host, count in zip(config.hosts, counts, strict=True)]
    env["MASTER_ADDR"] = spec.master_addr or hosts[0].name.rpartition("@")[2]
    # Below the range from which the kernel hands out ports.
    env["MASTER_PORT"] = str(
        spec.master_port or 10000 + int.from_bytes(os.urandom(3), "big") % 10000
    )
    if spec.interface:
        env.update(using_interface(spec.interface))
    command, words = spec.command, spec.command.words()
    if len(hosts) == 1:
        env["MASTER_ADDR"] = LOOPBACK
        if command.kind != "program":
            parts = command.kind, command.target, *command.args
            words = our_python("rank.direct", *parts, flags=("-u", *command.python_flags))
    task = our_python("agent.direct", ",".join(map(str, counts)), *words)
    assert config.starter
    start = direct_start(config.starter, hosts, task, env, spec.cwd, config.wrapping)
    return start.argv, start.env
