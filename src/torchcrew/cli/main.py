"""Pick the subcommand. Nothing heavy is imported before that, so that --help is instant."""

import os
import sys

from torchcrew import __version__

# Each is `main(argv) -> int` of the module torchcrew.cli.NAME, unless it shares a module.
COMMANDS = {
    "launch": "run a script on every accelerator of this machine or allocation",
    "submit": "the same as a Slurm or PBS batch job",
    "serve": "reserve hosts and keep torch loaded on them",
    "run": "run on the reserved hosts",
    "status": "show the reserved job",
    "logs": "show the output of the job's latest run",
    "stop": "release the reserved hosts",
    "stacks": "show where every rank of a live run is",
    "debug": "attach to ranks that are paused at breakpoint()",
    "test": "train a small model to check this machine or allocation",
    "doctor": "check the set-up of each host, and suggest remedies",
    "report": "print and redraw the metrics that a History recorded",
}
_SHARED_MODULES = {  # There, it is the function NAME.
    **dict.fromkeys(("run", "status", "logs", "stop"), "job"),
    **dict.fromkeys(("stacks", "debug"), "live"),
    **dict.fromkeys(("doctor", "test"), "checks"),
}


def _usage() -> str:
    rows = "".join(f"  {name:8}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: torchcrew COMMAND [options]\n\n"
        "Take a PyTorch training script from one process to many.\n\n"
        f"{rows}\n"
        "Start with: torchcrew launch -n 2 train.py\n"
        "Each command has its own --help."
    )


def main(argv: "list[str] | None" = None) -> int:
    _open_closed_streams()
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(f"torchcrew {__version__}")
    elif name in COMMANDS:
        return _run(name, rest)
    else:
        print(_refusal(name) if name else _usage(), file=sys.stderr)
        return 2
    return 0


def _refusal(name: str) -> str:
    if name.endswith(".py") or name.startswith("-"):
        return f"torchcrew: a command comes first, as in: torchcrew launch {name} ..."
    return f"torchcrew: there is no command {name!r}; choose from {', '.join(COMMANDS)}"


def _open_closed_streams() -> None:
    """A daemon may start us without them, and a socket of ours would then take their number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def _run(name: str, argv: "list[str]") -> int:
    from importlib import import_module

    from torchcrew.errors import RunFailed, TorchcrewError, UsageError

    try:
        module = import_module(f"torchcrew.cli.{_SHARED_MODULES.get(name, name)}")
        status: int = getattr(module, name if name in _SHARED_MODULES else "main")(argv)
        sys.stdout.flush()
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        return failure.exit_code
    except TorchcrewError as error:
        print(f"torchcrew: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python complains as it exits.
        return 141
    return status
