"""The options of a launch: ours, and torchrun's in both spellings and as PET_ variables.

An option that was not given is None, so that a served job's own can stand in for it.
"""

import argparse
import math
import os
import re
import signal
from collections.abc import Collection, Sequence
from typing import Any

from torchcrew.client.options.parser import Parser
from torchcrew.errors import UsageError

Options = argparse.Namespace


def _whole(least: int, most: int = 10**7) -> Any:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            span = f"of at least {least}" if most == 10**7 else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} must be a whole number {span}")
        return int(text)

    return convert


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number of seconds, such as 20")
    return value


def _per_host(text: str) -> int | str:
    if text in ("auto", "cpu", "gpu", "xpu"):
        return text
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be at least 1, or auto, cpu, gpu or xpu")
    return int(text)


def _nodes(text: str) -> str:
    found = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} must be a count such as 2, or a range: 1:4")
    return text


def _streams(text: str) -> dict[int, int]:
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be 1 (stdout), 2 (stderr) or 3 (both), or by local rank, as in 0:1,1:3"
        )
    pairs = (part.rpartition(":") for part in text.split(","))
    return {int(rank or -1): int(mask) for rank, _, mask in pairs}


def _ranks(text: str) -> tuple[int, ...] | None:
    if not re.fullmatch(r"(\d+(,\d+)*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be local ranks, as in 0,1")
    return tuple(map(int, text.split(","))) if text else None


def _signals(text: str) -> tuple[int, ...]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise argparse.ArgumentTypeError(f"{name!r} is no signal that can be handled")
    return tuple(signal.Signals[name] for name in names)


def _packages(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} must name packages, as in transformers,scipy")
    return names


SWITCH: dict[str, Any] = {"action": "store_const", "const": True}
_Table = dict[str, tuple[str, dict[str, Any]]]  # Flags, then help and argparse's settings.


def _takes(metavar: str, convert: Any = str, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "type": convert, **more}


_PLACEMENT: _Table = {
    "-n": ("ranks in all (default: one for each accelerator)", _takes("N", _whole(1), dest="n")),
    "--hosts": ("hosts to reach by ssh, as in a,b:4,node[1-8]", _takes("LIST")),
    "--hostfile": ("a file of hosts, as MPI or PBS writes it", _takes("FILE")),
    "--starter": ("srun, mpiexec, pbs_tmrsh or ssh (default: what fits)", _takes("NAME")),
    "--iface": ("the network interface between the ranks", _takes("NAME")),
}
_OURS: _Table = {
    "--prefix": ("start each line with its rank", SWITCH),
    "--preload": (
        "more packages to import once for all ranks",
        _takes("PACKAGES", _packages, action="extend"),
    ),
    "--no-fork": ("start each rank as a new interpreter", SWITCH),
    "--direct": ("have srun or mpiexec start each rank, with no hub", SWITCH),
    "--stall-after": ("report a wait of this long (20; 0 is never)", _takes("SECONDS", seconds)),
    "--stall-timeout": ("end the run after a wait of this long", _takes("SECONDS", seconds)),
    "--post-mortem": ("keep a rank that raises for the debugger", SWITCH),
    "--dry-run": ("print what would run, and stop", SWITCH),
}
_COUNTS: _Table = {
    "--nnodes": ("hosts to use (default: all of the job's)", _takes("N", _nodes)),
    "--nproc-per-node": ("ranks on each host, or auto, cpu, gpu, xpu", _takes("N", _per_host)),
}
_TORCHRUN: _Table = {
    "--standalone": ("use this host alone", SWITCH),
    "-m --module": ("COMMAND names a module", SWITCH),
    "--no-python": ("COMMAND is a program", SWITCH),
    "--run-path": ("COMMAND is a script", SWITCH),
    "--max-restarts": ("start all ranks again after a failure (0)", _takes("N", _whole(0))),
    "--shutdown-timeout": ("time to save after a signal (30)", _takes("SECONDS", seconds)),
    "--signals-to-handle": ("the signals that stop the run", _takes("LIST", _signals)),
    "--log-dir": ("keep each rank's output, and reports, here", _takes("FOLDER")),
    "-r --redirects": ("streams for the log alone: 1, 2, 3 or 0:1,1:3", _takes("MASK", _streams)),
    "-t --tee": ("streams for both the log and the console", _takes("MASK", _streams)),
    "--local-ranks-filter": ("the local ranks to show", _takes("LIST", _ranks)),
    "--master-addr": ("the address of the first host", _takes("ADDRESS")),
    "--local-addr": ("the same", _takes("ADDRESS")),
    "--master-port": ("the store's port (default: a free one)", _takes("PORT", _whole(0, 65535))),
    "--role": ("the value of ROLE_NAME", _takes("NAME")),
    "--virtual-local-rank": ("show each rank its own GPU alone, as local rank 0", SWITCH),
    "--rdzv-id": ("the value of TORCHELASTIC_RUN_ID", _takes("ID")),
    "--rdzv-endpoint": ("across hosts, torchrun takes over", _takes("HOST:PORT")),
    "--node-rank": ("across hosts, torchrun takes over", _takes("N", _whole(0))),
    **dict.fromkeys(
        ("--rdzv-backend", "--rdzv-conf", "--monitor-interval", "--start-method"),
        ("matters only if torchrun takes over", _takes("VALUE")),
    ),
    **dict.fromkeys(
        (
            *("--logs-specs", "--event-log-handler", "--numa-binding"),
            *("--duplicate-stdout-filters", "--duplicate-stderr-filters"),
        ),
        ("torchrun takes over", _takes("VALUE")),
    ),
}


def _dest(flags: str) -> str:
    return flags.split()[-1].lstrip("-").replace("-", "_")


_FROM_TORCHRUN = {**_COUNTS, **_TORCHRUN}
OUR_OPTIONS = tuple(map(_dest, {**_PLACEMENT, **_OURS}))


def flag(dest: str) -> str:
    return "-n" if dest == "n" else f"--{dest.replace('_', '-')}"


def given(options: Options, dests: Collection[str]) -> list[str]:
    """The flags, among these, that the user has set."""
    return [flag(dest) for dest in dests if getattr(options, dest) is not None]


def _add(parser: Parser, title: str, table: _Table) -> None:
    group = parser.add_argument_group(title)
    for flags, (summary, settings) in table.items():
        group.add_argument(*flags.split(), help=summary, **settings)
        if flags in _FROM_TORCHRUN and (other := f"--{_dest(flags)}") not in flags.split():
            group.add_argument(other, help=argparse.SUPPRESS, **settings)


def add_placement_options(parser: Parser) -> None:
    _add(parser, "where the ranks go", {**_PLACEMENT, **_COUNTS})


def add_launch_options(parser: Parser) -> None:
    add_placement_options(parser)
    _add(parser, "the run", _OURS)
    _add(parser, "as in torchrun (with underscores too, or as PET_ variables)", _TORCHRUN)


def launch_parser(command: str = "launch", description: str = "", usage: str = "") -> Parser:
    parser = Parser(command, description, usage or f"torchcrew {command} [options] COMMAND...")
    add_launch_options(parser)
    return parser


def _split(parser: Parser, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """As Parser.split, but a torchrun command in COMMAND's place gives up its options."""
    ours, command = parser.split(list(argv))
    name = os.path.basename(command[0]) if command else ""
    if re.fullmatch(r"python[\d.]*", name) and command[1:2] == ["-m"]:
        name, skipped = "".join(command[2:3]), 3
    else:
        skipped = 1
    if name == "torchcrew" and command[skipped : skipped + 1] == ["launch"]:
        skipped += 1
    elif name not in ("torchrun", "torch.distributed.run"):
        return ours, command
    more, command = _split(parser, command[skipped:])
    return ours + more, command


def parse_launch(parser: Parser, argv: Sequence[str]) -> tuple[Options, list[str]]:
    """The options, and the words of the command."""
    ours, command = _split(parser, argv)
    options = parser.parse_args(ours)
    for flags, (_, settings) in _FROM_TORCHRUN.items():
        dest = _dest(flags)
        text = os.environ.get(f"PET_{dest.upper()}")
        # -n on the command line outranks the variable that it would contradict.
        overruled = dest == "nproc_per_node" and options.n
        if text and getattr(options, dest, False) is None and not overruled:
            try:
                setattr(options, dest, settings.get("type", _switch)(text))
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"PET_{dest.upper()}: {error}") from None
    return options, command


def _switch(text: str) -> bool | None:
    if text.lower() not in ("0", "1", "false", "true"):
        raise argparse.ArgumentTypeError(f"{text!r} must be 0 or 1")
    return text.lower() in ("1", "true") or None


def launch_words(parser: Parser, argv: Sequence[str], without: Collection[str]) -> list[str]:
    """The same words, less the options that are stored under the names in `without`."""
    ours, command = _split(parser, argv)
    kept = [word for dest, words in parser.options(ours) if dest not in without for word in words]
    return [*kept, *(["--"] if command and command[0].startswith("-") else []), *command]


def node_count(options: Options) -> int | None:
    """None if --nnodes is absent, or a range."""
    least, _, most = (options.nnodes or "").partition(":")
    return int(least) if least and int(least) == int(most or least) else None
