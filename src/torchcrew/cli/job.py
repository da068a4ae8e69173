"""torchcrew run, status, logs and stop: the commands that use a served job, or a run by its id."""

import dataclasses
import json
import os
from argparse import Namespace

from msgspec.structs import replace

from torchcrew.client.jobs import job_file
from torchcrew.client.jobs.job import connection, load, plan_run
from torchcrew.client.jobs.logs import show_recent_output
from torchcrew.client.options.app import FIXED_WHEN_SERVED, NEVER_SERVED, served_options
from torchcrew.client.options.launch import launch_parser, parse_launch
from torchcrew.client.options.parser import Parser
from torchcrew.client.options.preview import describe_run
from torchcrew.client.run import RunClient
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Streams
from torchcrew.system.processes import STOPPING
from torchcrew.text import rank_list, say


def add_job_option(parser: Parser) -> None:
    parser.add_argument("--job", metavar="FILE", help=f"the job file ({job_file.DEFAULT_PATH})")


def run(argv: list[str]) -> int:
    parser = launch_parser(
        "run",
        "Run on the hosts that torchcrew serve has reserved, with the code and the environment "
        "as they are now. COMMAND and the options default to those given to serve.",
        "[COMMAND...]",
        refused=(*FIXED_WHEN_SERVED, *NEVER_SERVED),
    )
    add_job_option(parser)
    args = parse_launch(parser, argv)
    job = load(args.job)
    options, spec = plan_run(job, served_options(args), {})
    if options.dry_run:
        print("\n".join(describe_run(spec)))
        return 0
    spec = replace(spec, streams=Streams(stdin="forward"))
    with connection(job, sync=True) as channel:
        stopping = options.signals_to_handle or STOPPING
        return RunClient(channel, spec, as_command=True, stopping=stopping).execute()


def _add_choice(parser: Parser) -> None:
    parser.add_argument("run", nargs="?", metavar="ID", help="a run's id, from torchcrew runs")
    add_job_option(parser)


def _for_a_run(name: str, args: Namespace) -> int | None:
    """The command's exit status, unless it means the served job."""
    if args.run is not None and args.job:
        raise UsageError("an id and --job each say what is meant; give one of them")
    if args.run is None and (args.job or os.path.lexists(job_file.absolute(None))):
        return None
    from torchcrew.cli import runs

    return runs.list_live(name, args) if args.run is None else runs.COMMANDS[name](args)


def status(argv: list[str]) -> int:
    parser = Parser(
        "status", "Show a run, or the served job. The exit status is 1 if it has ended."
    )
    _add_choice(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    if (done := _for_a_run("status", args)) is not None:
        return done
    found = load(args.job).status()
    rows = {
        "job": f"{found.job_id or found.name} ({found.scheduler})",
        "state": found.state + (f": {found.detail}" if found.detail else ""),
        "hosts": ", ".join(found.hosts),
        "run": found.command and f"{found.command} on {found.world_size} ranks",
        "paused": found.paused and f"{rank_list(found.paused)}; attach with torchcrew debug",
        "runs": found.runs,
        "last": found.last_status is not None and f"exit status {found.last_status}",
    }
    text = "\n".join(f"{name + ':':8}{value}" for name, value in rows.items() if value)
    print(json.dumps(dataclasses.asdict(found), indent=2) if args.json else text)
    return 1 if found.state == "ended" else 0


def logs(argv: list[str]) -> int:
    parser = Parser("logs", "Show the output of a run, or of the served job's latest.")
    _add_choice(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    args = parser.parse_args(argv)
    if (done := _for_a_run("logs", args)) is not None:
        return done
    with connection(load(args.job)) as channel:
        return show_recent_output(channel, follow=args.follow)


def stop(argv: list[str]) -> int:
    parser = Parser("stop", "End a run; or end the served job, and release its hosts.")
    _add_choice(parser)
    args = parser.parse_args(argv)
    if (done := _for_a_run("stop", args)) is not None:
        return done
    load(args.job).stop()
    say("the job has ended")
    return 0
