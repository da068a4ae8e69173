"""From the options of a launch to what the hub is told: a run's spec, and a job's hosts."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from torchcrew.client.hub_start import new_name
from torchcrew.client.options.launch import LaunchOptions
from torchcrew.client.options.rendezvous import endpoint
from torchcrew.client.options.values import starter_words
from torchcrew.client.script.changes import script_changes
from torchcrew.client.script.imports import script_imports
from torchcrew.client.script.source import device_masks, read_source
from torchcrew.cluster.device_choice import read_request
from torchcrew.cluster.environment import END_FILE
from torchcrew.cluster.hosts import Host, is_this_host, parse_hosts, read_hostfile
from torchcrew.cluster.layout import Layout
from torchcrew.cluster.wrapping import Wrapping
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command, HubConfig, Logs, RunSpec, pack
from torchcrew.text import say

_NO_EFFECT = ("rdzv_backend", "rdzv_endpoint", "rdzv_conf", "monitor_interval", "start_method")
_LAUNCHER_ONLY = ("TORCHCREW_REQUEUE", END_FILE, "TORCHCREW_KEY")


def base_spec(
    command: Command, cwd: str, env: Mapping[str, str], *, is_here: bool = True
) -> RunSpec:
    """A run with default options. It raises for what would fail on every rank.

    Unless it `is_here`, the script is left for the agents to find.
    """
    read_request(env)  # A wrong device or backend is bad usage.
    env = {name: value for name, value in env.items() if name not in _LAUNCHER_ONLY}
    if env.get("PBS_JOBID") and env.get("OMP_NUM_THREADS") == env.get("NCPUS"):
        env.pop("OMP_NUM_THREADS", None)  # PBS's own value, which gives each rank every CPU.
    _check_text(cwd, command.target, *command.args, *env)
    tree = read_source(command, cwd) if is_here else None
    os.umask(umask := os.umask(0o077))  # The only way to read it.
    return RunSpec(
        command=command,
        cwd=cwd,
        env=pack(env),
        run_id=new_name(),
        umask=umask,
        fork=sys.platform == "linux",  # macOS's system libraries do not survive a fork.
        imports=script_imports(tree, command, cwd, env.get("PYTHONPATH", "")),
        **vars(script_changes(tree, command, cwd, env)),
        device_masks=device_masks(tree, env) if tree else {},
    )


def _check_text(*words: str) -> None:
    for word in words:
        if word.encode(errors="replace").decode() != word:
            raise UsageError(f"{word!a} is not valid UTF-8; pass it in an environment variable")


def run_spec(options: LaunchOptions, command: Command, cwd: str, env: Mapping[str, str]) -> RunSpec:
    in_image = command.kind == "script" and options.may_enter_image
    is_here = not in_image or os.path.exists(os.path.join(cwd, command.target))
    spec = base_spec(command, cwd, env, is_here=is_here)
    run_id = options.rdzv_id or spec.run_id
    address, port = _endpoint(options) or (options.master_addr, options.master_port)
    chosen = {
        "role": options.role,
        "master_addr": address or options.local_addr,
        "master_port": port,
        "interface": options.iface,
        "virtual_local_rank": options.virtual_local_rank,
        "max_restarts": options.max_restarts,
        "min_hosts": None if options.standalone else options.min_nodes,
        "host_timeout": options.host_timeout,
        "shutdown_timeout": _shutdown_timeout(options, env),
        "stall_after": options.stall_after,
        "stall_timeout": options.stall_timeout or None,
        "post_mortem": options.post_mortem,
    }
    return replace(
        spec,
        run_id=run_id,
        layout=layout(options),
        logs=_logs(options, cwd, f"{run_id}_{new_name()[:6]}" if options.rdzv_id else run_id),
        preload=options.preload or (),
        imports=None if options.no_preload else spec.imports,
        fork=spec.fork and not options.no_fork,
        **{name: value for name, value in chosen.items() if value is not None},
    )


def layout(options: LaunchOptions) -> Layout:
    if options.standalone and (options.min_nodes or options.node_count or 1) > 1:
        raise UsageError(f"--standalone means one host, not --nnodes {options.nnodes}; drop one")
    hosts = 1 if options.standalone else options.node_count
    return Layout(hosts, options.nproc_per_node, options.n)


def remark_on(options: LaunchOptions, unused: Sequence[str] = ()) -> None:
    """Name the flags that torchrun needs and we do not, after those known to be `unused`."""
    obeyed = ("rdzv_backend", "rdzv_endpoint") if _endpoint(options) else ()
    if flags := [*unused, *options.given([dest for dest in _NO_EFFECT if dest not in obeyed])]:
        say(f"{', '.join(flags)}: not needed, as torchcrew starts and joins the ranks itself")


def _endpoint(options: LaunchOptions) -> tuple[str, int] | None:
    """With torchrun's static rendezvous, the endpoint is the store's address."""
    static = options.rdzv_backend in (None, "static") and not options.standalone
    if not (static and options.rdzv_endpoint):
        return None
    host, port = endpoint(options.rdzv_endpoint)
    return host, port or options.master_port or 0


def _shutdown_timeout(options: LaunchOptions, env: Mapping[str, str]) -> float | None:
    text = env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    if options.shutdown_timeout is not None or not text:
        return options.shutdown_timeout
    if not text.isdecimal():
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={text} must be a number of seconds")
    return float(text)


def _logs(options: LaunchOptions, cwd: str, name: str) -> Logs:
    redirects, tee, parent = dict(options.redirects or {}), dict(options.tee or {}), options.log_dir
    if parent is None and any((*redirects.values(), *tee.values())):
        import tempfile

        parent, name = tempfile.gettempdir(), f"torchcrew_{name}"
    directory = None
    if parent not in (None, os.devnull):
        directory = os.path.normpath(
            os.path.join(cwd, os.path.expanduser(parent), name.replace("/", "_"))
        )
    mode = 0o777 if options.log_dir else 0o700  # All users can look into the temporary folder.
    return Logs(directory, mode, redirects, tee, options.local_ranks_filter, bool(options.prefix))


def open_logs(options: LaunchOptions, spec: RunSpec) -> None:
    if directory := spec.logs.directory:
        try:
            os.makedirs(directory, spec.logs.mode, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot make the log folder {directory}: {error.strerror}; give another --log-dir"
            ) from None
        if options.log_dir is None:
            say(f"logs go to {directory}")


def named_hosts(options: LaunchOptions) -> list[Host]:
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the hosts; give one of them")
    if options.hosts is not None:
        return parse_hosts(options.hosts)
    return [] if options.hostfile is None else read_hostfile(options.hostfile)


def placement(options: LaunchOptions, env: Mapping[str, str]) -> HubConfig:
    """The hosts that the options name, or else those of the job around us, or else this one."""
    from torchcrew.schedulers.allocation import current_allocation

    wanted = layout(options)
    hosts = named_hosts(options)
    allocation = None if options.standalone else current_allocation(env)
    config = HubConfig(name=new_name(), slots_first=bool(hosts), wrapping=wrapping(options))
    source = "that were named" if hosts else "of this job"
    hosts = hosts or (allocation.hosts if allocation else [])
    if (options.min_nodes or wanted.hosts or 1) > max(1, len(hosts)):
        if not hosts:
            raise UsageError(
                f"--nnodes {options.nnodes} needs hosts: give --hosts or --hostfile, run it in a "
                "Slurm or PBS job, or run it on each host with one --rdzv-endpoint"
            )
        raise UsageError(
            f"--nnodes {options.nnodes} is more than the {len(hosts)} host(s) {source} "
            f"({', '.join(host.name for host in hosts[:4])}); lower it, or add hosts"
        )
    has_spares = options.min_nodes is not None and not options.direct
    # As torchrun would, stay where we are.
    if wanted.hosts == 1 and not (config.slots_first or has_spares):
        hosts = [host for host in hosts if is_this_host(host.name, env)] or hosts
    config = replace(
        config, hosts=tuple(hosts if has_spares else hosts[: wanted.hosts][: wanted.total])
    )
    config = replace(config, min_hosts=options.min_nodes)
    here = len(config.hosts) <= 1 and all(is_this_host(each.name, env) for each in config.hosts)
    if here and not (options.starter or options.direct):
        if config.wrapping.options and (config.slots_first or not allocation):
            raise UsageError("--starter-option: a run on this host alone has no starter; drop it")
        if not config.wrapping.options:
            # On the host itself, the ssh starter runs the command, and needs no ssh.
            own = replace(config, hosts=config.hosts or (Host(os.uname().nodename),), starter="ssh")
            return own if config.wrapping.prefix else config
    from torchcrew.schedulers.starters import choose_starter

    # Named hosts may lie outside the allocation, where only ssh reaches.
    requested = options.starter or ("ssh" if config.slots_first else None)
    if not config.hosts:
        config = replace(config, hosts=(Host("localhost"),))
    in_slurm = allocation and allocation.scheduler == "slurm"
    if options.direct and (config.slots_first or not in_slurm):
        requested = options.starter or "mpiexec"
    return replace(config, starter=choose_starter(requested, allocation, env))


def wrapping(options: LaunchOptions) -> Wrapping:
    words = [word for text in options.starter_option or () for word in starter_words(text)]
    prefix = tuple(shlex.split(options.agent_prefix or ""))
    return Wrapping(prefix, tuple(words), working_directory() if prefix else "")


def with_keys(config: HubConfig) -> HubConfig:
    """Agents that ssh starts speak through it. The others dial the hub, and need its key."""
    if config.starter in (None, "ssh") and not config.batch:
        return config
    from torchcrew.protocol.keys import make_keys

    return replace(config, keys=make_keys())


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working directory has been removed; change to another") from None
