"""The options of a launch: ours, and torchrun's in both spellings and as PET_ variables."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from torchcrew.client.options import values
from torchcrew.client.options.parser import Parser
from torchcrew.cluster.hosts import MOST_RANKS
from torchcrew.errors import UsageError
from torchcrew.system.network import bare_address


class LaunchParser(Parser):
    """The parser of a subcommand whose options are followed by the command to run."""

    def split(self, argv: list[str]) -> tuple[list[str], list[str]]:
        """The leading options, and the command after them, which argparse must never see."""
        options, rest = [], list(argv)
        while rest and rest[0].startswith("-") and rest[0] != "--":
            word = rest.pop(0)
            typed = word.partition("=")[0] if word.startswith("--") else word[:2]
            name = typed if typed in self._option_string_actions else _completed(typed)
            action = self._option_string_actions.get(name)
            if action is None:
                self._refuse(word.partition("=")[0])
            options.append(name + word.removeprefix(typed))
            if action.nargs != 0 and typed == word and rest:
                if action.dest == "starter_option":  # argparse takes its value for an option.
                    options[-1] += f"={rest.pop(0)}"
                else:
                    options.append(rest.pop(0))
        return options, rest[rest[:1] == ["--"] :]

    def _refuse(self, flag: str) -> NoReturn:
        from difflib import get_close_matches

        known = list(self._option_string_actions)
        close = [name for name in known if name.startswith(flag)]
        # The dashes would make any two short names look alike.
        by_word = {name.lstrip("-"): name for name in known}
        close += [by_word[word] for word in get_close_matches(flag.lstrip("-"), by_word, 1, 0.75)]
        hint = f"did you mean {close[0]}?" if close else "a script's own options go after its name"
        self.error(f"unknown option {flag}; {hint}")


def _completed(start: str) -> str:
    """The one flag of torchrun's that starts so, since its parser takes that for the flag."""
    found = [
        flag(name)
        for name, option in _FLAGS.items()
        if option.in_torchrun and (flag(name).startswith(start) or f"--{name}".startswith(start))
    ]
    return found[0] if len(found) == 1 else start


class _Flag(NamedTuple):
    """How one option is written and read. Without a `metavar` it is a switch."""

    group: str
    summary: str
    metavar: str = ""
    convert: Callable[[str], Any] = str
    short: str = ""
    in_torchrun: bool = False
    repeats: bool = False  # Then `convert` gives a tuple, and those of each mention add up.

    def read(self, text: str | list[str], source: str) -> Any:
        if isinstance(text, list):
            return tuple(value for each in text for value in self.read(each, source))
        try:
            return (self.convert if self.metavar else values.switch)(text)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{source}: {error}") from None


def _option(*args: Any, **kwargs: Any) -> Any:
    return field(default=None, metadata={"flag": _Flag(*args, **kwargs)})


PLACEMENT = "where the ranks go"
_place = partial(_option, PLACEMENT)
_ours = partial(_option, "the run")
_torchrun = partial(
    _option, "as in torchrun (with underscores too, or as PET_ variables)", in_torchrun=True
)
_IF_TORCHRUN = ("matters only if torchrun takes over", "VALUE")
_ONLY_TORCHRUN = ("torchrun takes over", "VALUE")


@dataclass(frozen=True)
class LaunchOptions:
    """The arguments of a launch, as values. An option that was not given is None."""

    n: int | None = _place(
        "ranks in all (default: one for each accelerator)", "N", values.whole_number(1, MOST_RANKS)
    )
    hosts: str | None = _place("hosts to reach by ssh, as in a,b:4,node[1-8]", "LIST")
    hostfile: str | None = _place("a file of hosts, as MPI or PBS writes it", "FILE")
    starter: str | None = _place("srun, mpiexec, pbs_tmrsh or ssh (default: what fits)", "NAME")
    starter_option: tuple[str, ...] | None = _place(
        "one more option for it, such as --container-image=IMAGE",
        "FLAG",
        values.starter_option,
        repeats=True,
    )
    agent_prefix: str | None = _place(
        "put before each host's agent, such as 'apptainer exec IMAGE'", "WORDS", values.command_line
    )
    iface: str | None = _place("the network interface between the ranks", "NAME")
    nnodes: str | None = _place(
        "hosts to use, or MIN:MAX (default: all of the job's)", "N", values.nodes, in_torchrun=True
    )
    nproc_per_node: int | Literal["auto", "cpu", "gpu", "xpu"] | None = _place(
        "ranks on each host, or auto, cpu, gpu, xpu", "N", values.per_host, in_torchrun=True
    )

    prefix: bool | None = _ours("start each line with its rank")
    preload: tuple[str, ...] | None = _ours(
        "more modules to import once for all ranks", "MODULES", values.packages, repeats=True
    )
    no_preload: bool | None = _ours("import only torch, and --preload's, ahead of the script")
    no_fork: bool | None = _ours("start each rank as a new interpreter")
    direct: bool | None = _ours("have srun or mpiexec start each rank; no reports")
    stall_after: float | None = _ours(
        "report a wait of this long (20; 0 is never)", "SECONDS", values.seconds
    )
    stall_timeout: float | None = _ours(
        "end the run after a wait of this long", "SECONDS", values.seconds
    )
    host_timeout: float | None = _ours(
        "wait this long for a silent host (8 if it can be spared, else 300)",
        "SECONDS",
        values.seconds,
    )
    torchrun: bool | None = _ours("hand the launch to torchrun")
    post_mortem: bool | None = _ours("keep a rank that raises for the debugger")
    dry_run: bool | None = _ours("print what would run, and stop")

    standalone: bool | None = _torchrun("use this host alone")
    module: bool | None = _torchrun("COMMAND names a module", short="-m")
    no_python: bool | None = _torchrun("COMMAND is a program")
    run_path: bool | None = _torchrun("COMMAND is a script")
    max_restarts: int | None = _torchrun(
        "start all ranks again after a failure (0)", "N", values.whole_number(0)
    )
    shutdown_timeout: float | None = _torchrun(
        "time to save after a signal (30)", "SECONDS", values.seconds
    )
    signals_to_handle: tuple[int, ...] | None = _torchrun(
        "the signals that stop the run", "LIST", values.signals
    )
    log_dir: str | None = _torchrun("keep each rank's output, and reports, here", "FOLDER")
    redirects: Mapping[int, int] | None = _torchrun(
        "streams for the log alone: 1, 2, 3 or 0:1,1:3", "MASK", values.streams, "-r"
    )
    tee: Mapping[int, int] | None = _torchrun(
        "streams for both the log and the console", "MASK", values.streams, "-t"
    )
    local_ranks_filter: tuple[int, ...] | None = _torchrun(
        "the local ranks to show", "LIST", values.local_ranks
    )
    master_addr: str | None = _torchrun("the address of the first host", "ADDRESS", bare_address)
    local_addr: str | None = _torchrun("the address of this host", "ADDRESS", bare_address)
    master_port: int | None = _torchrun(
        "the port where launchers meet, else the store's", "PORT", values.whole_number(0, 65535)
    )
    role: str | None = _torchrun("the value of ROLE_NAME", "NAME")
    virtual_local_rank: bool | None = _torchrun("show each rank its own GPU alone, as local rank 0")
    rdzv_id: str | None = _torchrun("the run's id, the same on every host", "ID")
    rdzv_endpoint: str | None = _torchrun("where the launchers of all hosts meet", "HOST:PORT")
    node_rank: int | None = _torchrun("this host's number, from 0", "N", values.whole_number(0))
    rdzv_backend: str | None = _torchrun("static or c10d; torchrun takes over others", "NAME")
    rdzv_conf: str | None = _torchrun("timeouts and is_host, as in join_timeout=900", "PAIRS")
    monitor_interval: str | None = _torchrun(*_IF_TORCHRUN)
    start_method: str | None = _torchrun(*_IF_TORCHRUN)
    logs_specs: str | None = _torchrun(*_ONLY_TORCHRUN)
    event_log_handler: str | None = _torchrun(*_ONLY_TORCHRUN)
    numa_binding: str | None = _torchrun(*_ONLY_TORCHRUN)
    duplicate_stdout_filters: str | None = _torchrun(*_ONLY_TORCHRUN)
    duplicate_stderr_filters: str | None = _torchrun(*_ONLY_TORCHRUN)

    command: tuple[str, ...] = ()  # The words after the options.

    @property
    def node_count(self) -> int | None:
        """The N or the MAX of --nnodes."""
        return int(self.nnodes.rpartition(":")[2]) if self.nnodes else None

    @property
    def min_nodes(self) -> int | None:
        """The MIN of --nnodes MIN:MAX."""
        least, colon, _ = (self.nnodes or "").partition(":")
        return int(least) if colon else None

    @property
    def may_enter_image(self) -> bool:
        """Whether the ranks may see files that the launcher does not."""
        return bool(self.agent_prefix or self.starter_option)

    def given(self, names: Iterable[str]) -> list[str]:
        """The flags of those among these options that are set."""
        return [flag(name) for name in names if getattr(self, name) is not None]

    def without(self, *names: str) -> "LaunchOptions":
        unset: dict[str, Any] = dict.fromkeys(names)
        return replace(self, **unset)

    def with_variables(self, env: Mapping[str, str]) -> "LaunchOptions":
        """These options, with PET_ variables for those of torchrun's that were not given."""
        found = {}
        for name, option in _FLAGS.items():
            variable = f"PET_{name.upper()}"
            overruled = name == "nproc_per_node" and self.n  # The variable would contradict -n.
            unset = getattr(self, name) is None and not overruled
            if option.in_torchrun and unset and env.get(variable):
                found[name] = option.read(env[variable], variable)
        return replace(self, **found)

    def over(self, defaults: "LaunchOptions") -> "LaunchOptions":
        """These options, with `defaults` for the rest. Packages to preload add up."""
        if self.command:
            defaults = defaults.without("module", "no_python", "run_path")
        if self.n or self.nproc_per_node:
            defaults = defaults.without("n", "nproc_per_node")
        if self.nnodes or self.standalone:
            defaults = defaults.without("nnodes", "standalone")
        chosen = {name: value for name, value in vars(self).items() if value is not None}
        chosen["command"] = self.command or defaults.command
        chosen["preload"] = (*(defaults.preload or ()), *(self.preload or ())) or None
        return replace(defaults, **chosen)

    def flags(self) -> list[str]:
        """The options as words, for another program."""
        words = []
        for name, option in _FLAGS.items():
            if (value := getattr(self, name)) is None:
                continue
            if name == "n":
                words += ["-n", str(value)]
            elif option.repeats:
                words += [f"{flag(name)}={each}" for each in value]
            else:
                words.append(
                    f"{flag(name)}={values.to_text(value)}" if option.metavar else flag(name)
                )
        return words

    def argv(self) -> list[str]:
        """The options and the command as words, for a batch job's launch or the job file."""
        looks_like_a_flag = self.command and self.command[0].startswith("-")
        return [*self.flags(), *(["--"] if looks_like_a_flag else []), *self.command]


_FLAGS: dict[str, _Flag] = {f.name: f.metadata["flag"] for f in fields(LaunchOptions) if f.metadata}
OUR_OPTIONS = tuple(name for name, option in _FLAGS.items() if not option.in_torchrun)


def flag(name: str) -> str:
    return "-n" if name == "n" else f"--{name.replace('_', '-')}"


def launch_options(texts: Mapping[str, Any]) -> LaunchOptions:
    """Convert the options' texts, as a parser has stored them. Other keys are ignored."""
    given = {
        name: option.read(text, flag(name))
        for name, option in _FLAGS.items()
        if (text := texts.get(name)) is not None
    }
    return LaunchOptions(**given, command=tuple(texts.get("command", ())))


def add_launch_options(
    parser: Parser, only_group: str | None = None, refused: Sequence[str] = ()
) -> None:
    """The `refused` ones are left out of the help, but read, so that an error can say why."""
    titles = [only_group] if only_group else dict.fromkeys(each.group for each in _FLAGS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, option in _FLAGS.items():
        if group := groups.get(option.group):
            settings: dict[str, Any] = (
                {"metavar": option.metavar, "action": "append" if option.repeats else "store"}
                if option.metavar
                else {"action": "store_const", "const": "1"}
            )
            summary = argparse.SUPPRESS if name in refused else option.summary
            group.add_argument(*option.short.split(), flag(name), help=summary, **settings)
            if option.in_torchrun and "_" in name:
                group.add_argument(f"--{name}", help=argparse.SUPPRESS, **settings)


def launch_parser(
    command: str, description: str = "", words: str = "COMMAND...", refused: Sequence[str] = ()
) -> LaunchParser:
    parser = LaunchParser(command, description, f"torchcrew {command} [options] {words}")
    add_launch_options(parser, refused=refused)
    return parser


def parse_launch(parser: LaunchParser, argv: Sequence[str]) -> argparse.Namespace:
    """The texts of the options, and in `command` the words after them.

    A torchrun command in COMMAND's place gives up its options.
    """
    flags, command = parser.split(list(argv))
    while skipped := _launcher_words(command):
        more, command = parser.split(command[skipped:])
        flags += more
    return parser.parse_args(flags, argparse.Namespace(command=command))


def _launcher_words(command: list[str]) -> int:
    """How many words at the start of the command name a launcher."""
    name, count = os.path.basename("".join(command[:1])), 1
    if name == "srun" and (after := _launcher_words(command[1:])):
        return 1 + after
    if re.fullmatch(r"python[\d.]*", name) and command[1:2] == ["-m"]:
        name, count = "".join(command[2:3]), 3
    if name == "torchcrew" and command[count : count + 1] == ["launch"]:
        return count + 1
    return count if name in ("torchrun", "torch.distributed.run") else 0
