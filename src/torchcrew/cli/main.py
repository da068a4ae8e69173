"""Pick the subcommand. Nothing heavy is imported before that, so that --help is instant."""

import os
import sys

from torchcrew import __version__

# Each is the function `NAME(argv) -> int` of the module torchcrew.cli.MODULE.
COMMANDS = {
    "launch": ("launch", "run a script on every accelerator of this machine or allocation"),
    "submit": ("reserve", "the same as a Slurm or PBS batch job"),
    "serve": ("reserve", "start a served job, which keeps hosts with torch loaded"),
    "run": ("job", "run a script on the served job, with no wait for imports"),
    "runs": ("runs", "list past and live runs, and why each ended"),
    "status": ("job", "show a run, or the served job"),
    "logs": ("job", "show the output of a run, or of the served job's latest"),
    "stop": ("job", "end a run, or the served job"),
    "top": ("top", "show the speed of a live run's ranks, and name a straggler"),
    "stacks": ("live", "show where every rank of a live run is"),
    "debug": ("live", "attach to ranks that are paused at breakpoint()"),
    "test": ("checks", "train a small model to check this machine or allocation"),
    "doctor": ("checks", "check the set-up of each host, and suggest remedies"),
    "report": ("report", "print and redraw the metrics that a History recorded"),
}


def _usage() -> str:
    rows = "".join(f"  {name:8}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: torchcrew COMMAND [options]\n\n"
        "Take a PyTorch training script from one process to many.\n\n"
        f"{rows}\n"
        "Start with: torchcrew launch -n 2 train.py\n"
        "Each command has its own --help."
    )


def main(argv: "list[str] | None" = None) -> int:
    _open_closed_streams()
    if argv is None and os.getpid() == 1:
        from torchcrew.system.first_process import serve_as_init

        serve_as_init()
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("-h", "--help", "help"):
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
        if name == "launch":
            from torchcrew.client.hub_start import guess

            guess(argv)
        module = import_module(f"torchcrew.cli.{COMMANDS[name][0]}")
        status: int = getattr(module, name)(argv)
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
