"""What `serve` is asked to run: a command list, or a torchx AppDef, as the words of a launch."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import Any

from msgspec import Struct

from torchcrew.client.options import handover
from torchcrew.client.options.launch import (
    Options,
    launch_parser,
    launch_words,
    node_count,
    parse_launch,
)
from torchcrew.errors import UsageError

# A served job joins its own hosts. These often hold a $VARIABLE that no shell has expanded.
_RENDEZVOUS = ("rdzv_endpoint", "rdzv_backend", "rdzv_conf", "node_rank", "master_addr")
_LAUNCHES = re.compile(r"torchrun|torch\.distributed\.run|python[\d.]*|torchcrew|.*\.py")


class App(Struct):
    words: list[str]
    env: dict[str, str] = {}
    cpus: int | None = None
    gpus: int | None = None
    memory_mb: int | None = None


def read_app(app: Any, name: str, cwd: str, say: Callable[[str], None]) -> App:
    if not hasattr(app, "roles"):
        return App(served_words(command_list(app), say))
    if len(app.roles) != 1:
        names = ", ".join(str(getattr(role, "name", "?")) for role in app.roles) or "none"
        raise UsageError(
            f"the AppDef has {len(app.roles)} roles ({names}), and a job runs one command on all "
            "of its hosts; serve each role as a job of its own"
        )
    role = app.roles[0]
    macros = {"img_root": cwd, "app_id": name, "replica_id": "0", "rank0_env": "MASTER_ADDR"}

    def expand(text: object) -> str:
        return Template(str(text)).safe_substitute(macros)

    words = served_words(_role_words(role.entrypoint, list(map(expand, role.args)), say), say)
    resource = getattr(role, "resource", None)
    cpus, gpus, memory = (
        max(0, getattr(resource, key, 0)) or None for key in ("cpu", "gpu", "memMB")
    )
    env = {key: expand(value) for key, value in getattr(role, "env", {}).items()}
    return App([*_role_flags(role, parse(words)[0]), *words], env, cpus, gpus, memory)


def command_list(command: Any) -> list[str]:
    if isinstance(command, str) or not isinstance(command, Sequence):
        raise UsageError(
            f'the command must be a list of words, such as ["torchrun", "--nproc-per-node=2", '
            f'"train.py"], not {command!r}'
        )
    return [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]


def _role_words(entrypoint: str, args: list[str], say: Callable[[str], None]) -> list[str]:
    program = os.path.basename(entrypoint)
    if program in ("bash", "sh") and args[:1] == ["-c"] and len(args) == 2:  # torchx's dist.ddp.
        words = shlex.split(args[1])
        if words[:1] == ["torchrun"] or words[1:3] == ["-m", "torch.distributed.run"]:
            return words
    if not _LAUNCHES.fullmatch(program) and args[:1] == ["torchrun"]:
        say(f"the entrypoint {entrypoint} is not run; give what it prepares as setup lines")
        return args
    return [entrypoint, *args]


def _role_flags(role: Any, options: Options) -> list[str]:
    replicas, hosts = getattr(role, "num_replicas", 1), node_count(options)
    if getattr(role, "min_replicas", None) not in (None, replicas):
        raise UsageError("min_replicas makes a job elastic, which only torchrun is; remove it")
    if replicas > 1 and hosts not in (None, replicas):
        raise UsageError(f"num_replicas={replicas} contradicts --nnodes {hosts}; make them agree")
    flags = [] if hosts else [f"--nnodes={replicas}"]
    if (retries := getattr(role, "max_retries", 0)) and options.max_restarts is None:
        flags.append(f"--max-restarts={retries}")
    return flags


def served_words(words: Sequence[str], say: Callable[[str], None]) -> list[str]:
    """Without what only a launcher on each host would need. Raises for what a job cannot do."""
    parser = launch_parser("serve")
    flags = dict(parser.options(launch_words(parser, words, ())))
    unneeded = [dest for dest in _RENDEZVOUS if dest in flags]
    if "$" in "".join(flags.get("master_port", ())):
        unneeded.append("master_port")
    if unneeded:
        names = ", ".join(flags[dest][0].partition("=")[0] for dest in unneeded)
        say(f"{names}: not needed, as the job joins its hosts itself")
    kept = launch_words(parser, words, unneeded)
    options, _ = parse(kept)
    if reason := handover.needs_torchrun(options):
        raise UsageError(f"{reason}, which a served job cannot do; use torchcrew launch")
    if options.direct:
        raise UsageError("--direct has no hub, and a served job is one; use torchcrew launch")
    return kept


def parse(words: Sequence[str]) -> tuple[Options, list[str]]:
    options, command = parse_launch(launch_parser("run"), words)
    for dest in _RENDEZVOUS:  # They may have come from PET_ variables.
        setattr(options, dest, None)
    return options, command


def overlaid(stored: Sequence[str], new: Sequence[str]) -> tuple[Options, list[str], bool]:
    """A run's own options over the job's, its command, and whether that is the job's own."""
    (base, base_command), (options, command) = parse(stored), parse(new)
    for dest in ("hosts", "hostfile", "starter"):
        if getattr(options, dest) not in (None, getattr(base, dest)):
            raise UsageError(f"--{dest}: a job's hosts are fixed when it is served; drop it")
    replaced: Mapping[str, object] = {
        **dict.fromkeys(("module", "no_python", "run_path"), command),
        **dict.fromkeys(("n", "nproc_per_node"), options.n or options.nproc_per_node),
        **dict.fromkeys(("nnodes", "standalone"), options.nnodes or options.standalone),
    }
    options.preload = [*(base.preload or ()), *(options.preload or ())]
    for dest, value in vars(base).items():
        if getattr(options, dest) is None and not replaced.get(dest):
            setattr(options, dest, value)
    return options, command or base_command, not command
