"""The options of a served job, from a command list or a torchx AppDef, and those of its runs."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from string import Template
from typing import Any

from msgspec import Struct

from torchcrew.client.options import handover
from torchcrew.client.options.launch import (
    LaunchOptions,
    flag,
    launch_options,
    launch_parser,
    parse_launch,
)
from torchcrew.client.options.rendezvous import RENDEZVOUS_OPTIONS
from torchcrew.cluster.layout import REPLICA_ID
from torchcrew.errors import UsageError
from torchcrew.text import say

_LAUNCHES = re.compile(r"torchrun|torch\.distributed\.run|python[\d.]*|torchcrew|.*\.py")
FIXED_WHEN_SERVED = ("hosts", "hostfile", "starter", "starter_option", "agent_prefix")
NEVER_SERVED = ("direct", "torchrun")
_STARTERS = ("srun", "mpirun", "mpiexec")


class App(Struct):
    """What a job is asked to run, and the resources that each of its hosts needs."""

    options: LaunchOptions
    env: dict[str, str] = {}
    cpus: int | None = None
    gpus: int | None = None
    memory_mb: int | None = None


def read_app(app: Any, name: str, cwd: str) -> App:
    if not hasattr(app, "roles"):
        return App(read_command(app))
    if len(app.roles) != 1:
        names = ", ".join(str(getattr(role, "name", "?")) for role in app.roles) or "none"
        raise UsageError(
            f"the AppDef has {len(app.roles)} roles ({names}), and a job runs one command on all "
            "of its hosts; serve each role as a job of its own"
        )
    role = app.roles[0]
    replica = REPLICA_ID if getattr(role, "num_replicas", 1) > 1 else "0"
    macros = {"img_root": cwd, "app_id": name, "replica_id": replica, "rank0_env": "MASTER_ADDR"}

    def expand(text: object) -> str:
        return Template(str(text)).safe_substitute(macros)

    options = read_command(_role_words(role.entrypoint, list(map(expand, role.args))))
    if any(REPLICA_ID in word for word in (*options.flags(), *options.command[:1])):
        raise UsageError(
            "${replica_id} is in the launch's options or script, which all hosts share",
            "use it only in the script's arguments, or in env",
        )
    resource = getattr(role, "resource", None)
    cpus, gpus, memory = (
        max(0, getattr(resource, key, 0)) or None for key in ("cpu", "gpu", "memMB")
    )
    env = {key: expand(value) for key, value in getattr(role, "env", {}).items()}
    return App(_with_role(role, options), env, cpus, gpus, memory)


def read_command(command: Any) -> LaunchOptions:
    """The options in a command list, such as ["torchrun", "--nproc-per-node=2", "train.py"]."""
    if isinstance(command, str) or not isinstance(command, Sequence):
        raise UsageError(
            f'the command must be a list of words, such as ["torchrun", "--nproc-per-node=2", '
            f'"train.py"], not {command!r}'
        )
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
    return served_options(parse_launch(launch_parser("serve"), words))


def _role_words(entrypoint: str, args: list[str]) -> list[str]:
    program = os.path.basename(entrypoint)
    if program in ("bash", "sh") and args[:1] == ["-c"] and len(args) == 2:  # torchx's dist.ddp.
        words = shlex.split(args[1])
        if words[:1] == ["torchrun"] or words[1:3] == ["-m", "torch.distributed.run"]:
            return words
    if not _LAUNCHES.fullmatch(program) and args[:1] == ["torchrun"]:
        say(f"the entrypoint {entrypoint} is not run; give what it prepares as setup lines")
        return args
    return [entrypoint, *args]


def _with_role(role: Any, options: LaunchOptions) -> LaunchOptions:
    replicas, effective = getattr(role, "num_replicas", 1), with_variables(options)
    hosts = effective.node_count
    least = getattr(role, "min_replicas", None)
    if replicas > 1 and hosts not in (None, replicas):
        raise UsageError(f"num_replicas={replicas} contradicts --nnodes {hosts}; make them agree")
    texts = {} if hosts else {"nnodes": f"{least}:{replicas}" if least else str(replicas)}
    if (retries := getattr(role, "max_retries", 0)) and effective.max_restarts is None:
        texts["max_restarts"] = str(retries)
    own = launch_options(texts)
    return replace(options, **{name: getattr(own, name) for name in texts})


def job_options(args: argparse.Namespace) -> LaunchOptions:
    """The options of a job that starts its own hosts. It raises for what could only hang there."""
    # Their values often hold a $VARIABLE that no shell has expanded.
    unneeded = [name for name in RENDEZVOUS_OPTIONS if getattr(args, name) is not None]
    if "$" in (args.master_port or ""):
        unneeded.append("master_port")
    if unneeded:
        say(f"{', '.join(map(flag, unneeded))}: not needed, as the job joins its hosts itself")
    options = launch_options({**vars(args), **dict.fromkeys(unneeded)})
    programs = [os.path.basename(word) for word in options.command]
    if programs and programs[0] in _STARTERS and {"torchrun", "torchcrew"} & {*programs}:
        raise UsageError(
            f"the job starts its hosts itself, and each rank would run {programs[0]} again. Drop "
            f"{programs[0]} and its options, or pass those with --starter-option"
        )
    return options


def served_options(args: argparse.Namespace) -> LaunchOptions:
    options = job_options(args)
    if reason := handover.needs_torchrun(with_variables(options)):
        raise UsageError(f"{reason}, which a served job cannot do; use torchcrew launch")
    if options.direct:
        raise UsageError(
            "a served job starts its ranks itself; drop --direct, or use torchcrew launch"
        )
    return options


def with_variables(options: LaunchOptions) -> LaunchOptions:
    """The options, with the PET_ variables that apply to a job that starts its own hosts."""
    return options.with_variables(os.environ).without(*RENDEZVOUS_OPTIONS)


def run_options(argv: Sequence[str], own: LaunchOptions) -> LaunchOptions:
    """A run's own options over those that the job file holds as `argv`."""
    defaults = launch_options(vars(parse_launch(launch_parser("serve"), argv)))
    for name in FIXED_WHEN_SERVED:
        if getattr(own, name) not in (None, getattr(defaults, name)):
            raise UsageError(f"{flag(name)}: a job's hosts are fixed when it is served; drop it")
    return with_variables(own.over(defaults))
