"""Whether a launch is one of several that form a run, and where they meet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchcrew.client.options.launch import LaunchOptions
from torchcrew.cluster.hosts import expand_hostlist, is_this_host, same_host
from torchcrew.cluster.launchers import Identity, detect, find_launcher, job_hosts, size_is_guessed
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Rendezvous
from torchcrew.schedulers.allocation import current_allocation, in_slurm_step
from torchcrew.system.network import LOOPBACK, ports_for

# What only a launcher on each host needs.
RENDEZVOUS_OPTIONS = ("rdzv_endpoint", "rdzv_backend", "rdzv_conf", "node_rank", "master_addr")
_STARTING = ("hosts", "hostfile", "starter", "direct", "agent_prefix", "starter_option")
_STATIC_PORT, _C10D_PORT, _STATIC_TIMEOUT = 29500, 29400, 900.0  # torchrun's defaults.
_KEEP_ALIVE = {"keep_alive_interval": 5.0, "keep_alive_max_attempt": 3.0}
_TIMEOUTS = ("join_timeout", "timeout", "read_timeout", "last_call_timeout")
_TRUE, _FALSE = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


@dataclass(frozen=True)
class RendezvousPlan:
    """The options less those that the rendezvous has used, and the flags that had no effect."""

    options: LaunchOptions
    rendezvous: Rendezvous | None = None
    unused: tuple[str, ...] = ()


def plan_rendezvous(options: LaunchOptions, env: Mapping[str, str]) -> RendezvousPlan:
    """Tell a launch that joins others from one that starts its hosts itself, or has only one."""
    task = _task(options, env)
    host, port = _address(options)
    one_host = options.node_count == 1 and not (task and options.rdzv_backend == "c10d")
    if options.standalone or one_host or (port == 0 and _least(options) == 1):
        return _alone(options)
    if task:
        if flags := options.given(_STARTING):
            raise _several_copies(
                task, f"{flags[0]} would have each start every host", "Drop that option"
            )
        if not options.nnodes:
            options = replace(options, nnodes=str(task.world_size))
    elif options.given(_STARTING) or not options.nnodes:
        return _alone(options)
    elif options.node_rank is None:
        if _is_the_jobs_script(options, env):
            unused = options.given(RENDEZVOUS_OPTIONS)
            return RendezvousPlan(options.without(*RENDEZVOUS_OPTIONS), unused=tuple(unused))
        if not (host or port or options.rdzv_backend == "c10d"):
            return RendezvousPlan(options)
    return _joining(options, env, task)


def _least(options: LaunchOptions) -> int:
    return options.min_nodes or options.node_count or 1


def _alone(options: LaunchOptions) -> RendezvousPlan:
    if options.node_rank and options.rdzv_backend != "c10d":
        raise UsageError(
            f"--node-rank {options.node_rank} needs --nnodes above 1 and a launcher on each host, "
            "and so none of --standalone, --hosts and --starter"
        )
    return RendezvousPlan(options)


def _joining(
    options: LaunchOptions, env: Mapping[str, str], task: Identity | None
) -> RendezvousPlan:
    host, port = _address(options)
    conf, c10d = read_conf(options.rdzv_conf), options.rdzv_backend == "c10d"
    step, expected = _step(task, env), _expected(task, env)
    if port == 0:
        raise UsageError("the other hosts cannot find port 0; give a fixed one, such as 29500")
    # Only here is it known that the first task is at the address.
    by_task = task is not None and not host and (not c10d or task.local_world_size == 1)
    if task and by_task:
        host = _first_host(task, options, expected, env)
        port = port or ports_for(step)[0]
    node_rank = None if c10d else _node_rank(options, task)
    is_host = None if node_rank is None else node_rank == 0
    if task and options.node_rank is None:
        is_host = task.rank == 0 if by_task else None
    elif is_host and task and task.rank and expected and same_host(host, expected[0]):
        raise UsageError(
            f"task {task.rank} was given --node-rank 0, which belongs on {host}. Leave it out: "
            "a variable in its place is read before the tasks start"
        )
    settings: dict[str, Any] = {} if c10d else {"join_timeout": _STATIC_TIMEOUT}
    for key, field in (
        ("timeout", "join_timeout"),
        ("join_timeout", "join_timeout"),
        ("read_timeout", "dial_timeout"),
        ("last_call_timeout", "last_call"),
    ):
        if key in conf:
            settings[field] = _number(conf, key)
    rendezvous = Rendezvous(
        host=host or LOOPBACK,
        port=port or (_C10D_PORT if c10d else _STATIC_PORT),
        is_host=_is_host(conf["is_host"]) if "is_host" in conf else is_host,
        node_rank=node_rank,
        job_id=options.rdzv_id or step,
        local_addr=options.local_addr,
        expected=tuple(expected) if len(expected) == options.node_count else (),
        key=env.get("TORCHCREW_KEY", ""),
        **settings,
    )
    if options.host_timeout is None and conf.keys() & _KEEP_ALIVE:
        interval, tries = (
            _number(conf, key) if key in conf else default for key, default in _KEEP_ALIVE.items()
        )
        options = replace(options, host_timeout=interval * tries)
    known = (*_TIMEOUTS, *_KEEP_ALIVE, "is_host", "store_type")
    unused = [f"--rdzv-conf {key}" for key in conf if key not in known]
    unused += options.given(["node_rank"] * c10d)
    if options.rdzv_endpoint:
        unused += options.given(["master_addr"] + ["master_port"] * (port != options.master_port))
    rest = options.without(*RENDEZVOUS_OPTIONS, "master_port", "local_addr")
    return RendezvousPlan(rest, rendezvous, tuple(unused))


def endpoint(text: str) -> tuple[str, int | None]:
    """The host and port of --rdzv-endpoint."""
    if text.count(":") > 1 and "[" not in text:  # An IPv6 address, which then has no port.
        text = f"[{text.strip()}]"
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip(), re.ASCII)
    if not found or int(found[3] or 0) > 65535:
        raise UsageError(f"--rdzv-endpoint {text} must be HOST:PORT, as in node1:29400")
    return found[1] or found[2], int(found[3]) if found[3] else None


def _address(options: LaunchOptions) -> tuple[str, int | None]:
    if not options.rdzv_endpoint or options.standalone:
        return options.master_addr or "", options.master_port
    host, port = endpoint(options.rdzv_endpoint)
    # Beside a c10d endpoint, torchrun ignores --master-port.
    return host, options.master_port if port is None and options.rdzv_backend != "c10d" else port


def read_conf(text: str | None) -> dict[str, str]:
    conf = {}
    for pair in filter(str.strip, (text or "").split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        if not (key and value):
            raise UsageError(f"--rdzv-conf {pair!r} must be KEY=VALUE, as in join_timeout=900")
        conf[key] = value
    return conf


def _number(conf: Mapping[str, str], key: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", conf[key]):
        raise UsageError(f"--rdzv-conf {key}={conf[key]} must be a number, such as 60")
    return float(conf[key])


def _is_host(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise UsageError(f"--rdzv-conf is_host={text} must be true or false")
    return text.lower() in _TRUE


def _node_rank(options: LaunchOptions, task: Identity | None) -> int | None:
    rank, most = options.node_rank, options.node_count or 1
    if rank is None:
        if task is None:
            return 0
        return task.rank if task.world_size == most and options.min_nodes in (None, most) else None
    if rank >= most:
        raise UsageError(f"--node-rank {rank} must be below --nnodes {most}, as it counts from 0")
    return rank


def _task(options: LaunchOptions, env: Mapping[str, str]) -> Identity | None:
    """This launch's place, if srun or mpiexec has started several copies of it."""
    if "TORCHELASTIC_RUN_ID" in env:  # A rank has started it, and its variables are the rank's.
        return None
    outer = {**env, "RANK": ""}  # Container hooks copy the task's number there.
    launcher = find_launcher(outer)
    if launcher is None or launcher.rank == "RANK":
        return None
    is_told = options.standalone or (options.nnodes and options.rdzv_backend == "c10d")
    if (is_told or options.node_rank is not None) and size_is_guessed(outer):
        return None  # PALS may not tell how many tasks it has started, and the flags need no more.
    task = detect(outer)
    return task if task.world_size > 1 else None


def _is_the_jobs_script(options: LaunchOptions, env: Mapping[str, str]) -> bool:
    """Whether this is a batch script or a job's shell, which runs once, with hosts enough."""
    in_step = in_slurm_step(env) and "SLURM_PTY_PORT" not in env
    if in_step or env.get("PBS_TASKNUM", "1") != "1" or find_launcher({**env, "RANK": ""}):
        return False
    job = current_allocation(env)
    return job is not None and len(job.hosts) >= max(_least(options), 2)


def _step(task: Identity | None, env: Mapping[str, str]) -> str:
    """What the tasks of one srun or mpiexec have in common, and no others."""
    names = task.launcher.job.split()[:2] if task and task.launcher else []
    values = [env[name] for name in names if env.get(name)]
    return ".".join(values) or (env.get("PBS_JOBID") or env.get("SLURM_JOB_ID", "") if task else "")


def _expected(task: Identity | None, env: Mapping[str, str]) -> list[str]:
    if task and task.launcher and task.launcher.name == "srun":
        return expand_hostlist(env.get("SLURM_STEP_NODELIST", ""))
    return env.get("SKYPILOT_NODE_IPS", "").split() or re.findall(
        r'"([\w.-]+)"', env.get("SM_HOSTS", "")
    )


def _first_host(
    task: Identity, options: LaunchOptions, expected: list[str], env: Mapping[str, str]
) -> str:
    shared = (task.local_world_size or 1) > 1 or 0 < len(expected) < task.world_size
    if shared and options.node_rank is None:
        raise _several_copies(task, "some share a host, where each would take every accelerator")
    if _least(options) > task.world_size:
        raise UsageError(
            f"--nnodes {options.nnodes} is more than the {task.world_size} copies of this launch "
            "that were started; leave it out, or start one on each host"
        )
    if "SLURM_PTY_PORT" in env:
        raise _several_copies(task, "with --pty, the others may be shells that have ended")
    hosts = expected or expand_hostlist(env.get("SLURM_JOB_NODELIST", "")) or job_hosts(env)
    if not hosts or (task.rank == 0 and not expected and not is_this_host(hosts[0], env)):
        raise _several_copies(task, "does not say where the first is", "Give --master-addr")
    return hosts[0]


def _several_copies(
    task: Identity, trouble: str, remedy: str = "Start one on each host"
) -> UsageError:
    assert task.launcher
    return UsageError(
        f"{task.launcher.name} has started several copies of this launch, and {trouble}. "
        f"{remedy}, or start only one, with nothing before it, or add --standalone for a separate "
        "run in each task"
    )
