"""torchcrew run, status, logs and stop: the commands that use a served job."""

import dataclasses
import json

from msgspec.structs import replace

from torchcrew.client.display import Display
from torchcrew.client.jobs import job_file
from torchcrew.client.jobs.job import connection, load, plan_run
from torchcrew.client.options.app import served_options
from torchcrew.client.options.launch import Parser, launch_parser, parse_launch
from torchcrew.client.options.preview import describe_run
from torchcrew.client.run import RunClient
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel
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


def status(argv: list[str]) -> int:
    parser = Parser("status", "Show the served job. The exit status is 1 if it has ended.")
    add_job_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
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
    parser = Parser("logs", "Show the last 2 MB of output of the served job's latest run.")
    add_job_option(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    args = parser.parse_args(argv)
    with connection(load(args.job)) as channel:
        display = Display(lambda: None, most_pending=64)
        try:
            channel.send(m.GetLogs(args.follow))
            _show(channel, display)
        finally:
            display.close(None)
    return display.status


def _show(channel: HubChannel, display: Display) -> None:
    while not display.failure:
        match message := channel.receive(0.5):
            case m.Started() | m.Output() | m.Notice() | m.Stalled() | m.Failed():
                display.show(message)
            case m.Refusal():
                raise message.error
            case m.Done():
                return


def stop(argv: list[str]) -> int:
    parser = Parser("stop", "End the served job and any run on it, and release its hosts.")
    add_job_option(parser)
    load(parser.parse_args(argv).job).stop()
    say("the job has ended")
    return 0
