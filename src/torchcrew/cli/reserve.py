"""torchcrew submit and serve: the commands that ask for hosts, often of a scheduler."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace

from torchcrew.cli.job import add_job_option
from torchcrew.client.hub_start import new_name
from torchcrew.client.jobs import submitted
from torchcrew.client.jobs.serve import SCHEDULERS, JobRequest
from torchcrew.client.jobs.submit import launch_request
from torchcrew.client.options import handover, plan
from torchcrew.client.options.app import NEVER_SERVED, App, job_options, served_options
from torchcrew.client.options.command import parse_command
from torchcrew.client.options.launch import LaunchOptions, launch_parser, parse_launch
from torchcrew.client.options.rendezvous import RENDEZVOUS_OPTIONS
from torchcrew.client.options.values import seconds
from torchcrew.client.recorder import record_submission
from torchcrew.cluster.layout import HostResources, rank_counts
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import Command
from torchcrew.schedulers import batch
from torchcrew.schedulers.starters import check_starter
from torchcrew.system.run_records import ID_VARIABLE
from torchcrew.text import say

_NAMED_HOSTS = ("hosts", "hostfile")
# For these, "true" and "false" are names like any other.
_TEXT_OPTIONS = (
    *("job-name", "name", "J", "N", "comment", "output", "o", "error", "chdir", "mail-user"),
    *("partition", "queue", "p", "q", "account", "project", "A", "P", "qos", "reservation"),
    *("constraint", "C", "wckey"),
)


def _add_batch_options(group: "argparse._ArgumentGroup") -> None:
    """The options that submit and serve pass to a scheduler."""
    group.add_argument(
        "-o",
        "--option",
        dest="scheduler_options",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of sbatch or qsub, such as time=2:00:00, gpus-per-node=8 or exclusive",
    )
    group.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of bash to run first, such as 'module load cuda'",
    )


def _scheduler_options(texts: Sequence[str]) -> dict[str, object]:
    return dict(map(_option, texts))


def _option(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if equals and not value:
        raise UsageError(f"-o {text} has no value; write KEY=VALUE, or KEY alone for a switch")
    key = key.lstrip("-")
    if key.replace("_", "-") not in _TEXT_OPTIONS:
        return key, {"": True, "true": True, "false": False}.get(value.lower(), value)
    if not value:
        raise UsageError(f"-o {key} has no value; write {key}=VALUE")
    return key, value


def submit(argv: list[str]) -> int:
    parser = launch_parser(
        "submit",
        "Run a launch as a batch job, and print the job's id and its log's path. The job gets "
        "SIGUSR1 before its time limit, and is requeued if the script then saves and stops.",
        refused=_NAMED_HOSTS,
    )
    group = parser.add_argument_group("the batch job")
    group.add_argument(
        "--scheduler", choices=list(batch.SCHEDULERS), help="default: the one that is installed"
    )
    _add_batch_options(group)
    group.add_argument("--wait", action="store_true", help="follow the log, and return the status")
    group.add_argument(
        "--snapshot", action="store_true", help="run a copy of the project as it is now"
    )
    args = parse_launch(parser, argv)
    typed = job_options(args)
    # The job inherits the environment, and would wait for other launchers.
    for name in RENDEZVOUS_OPTIONS:
        os.environ.pop(f"PET_{name.upper()}", None)
    launch = typed.with_variables(os.environ)
    if not launch.command:
        parser.error("name what to run, as in: torchcrew submit -o time=1:00:00 train.py")
    # A typing mistake should not cost a wait in the queue. But a setup line may fetch the code.
    cwd = plan.working_directory()
    command = Command("code") if args.setup else parse_command(launch, cwd, os.environ, say)
    plan.run_spec(launch, command, cwd, {} if args.setup else os.environ)
    options = _scheduler_options(args.scheduler_options)
    scheduler = args.scheduler or batch.installed_scheduler()
    is_array = bool(options.keys() & {"array", "a" if scheduler == "slurm" else "J"})
    if args.wait and is_array:
        raise UsageError("--wait follows one log, and an array has many; drop one of the two")
    request = launch_request(typed, options=options, setup=args.setup, wait=args.wait)
    _check_batch_launch(launch, scheduler, batch.SCHEDULERS[scheduler].host_counts(request))
    if launch.dry_run:
        print(submitted.describe(scheduler, request, launch.command, args.snapshot))
        return 0
    run_id = new_name()
    if not is_array:  # Not in the environment, which -o export=NONE would drop.
        request = replace(request, command=["env", f"{ID_VARIABLE}={run_id}", *request.command])
    job = submitted.submit_project(scheduler, request, launch.command, args.snapshot)
    record_submission(run_id, launch.command, scheduler, job.id, str(job.log), is_array)
    # With --wait, stdout is the job's alone.
    print(f"job: {job.id}\nlog: {job.log}", file=sys.stderr if args.wait else sys.stdout)
    try:
        status = job.follow(sys.stdout.buffer, say) if args.wait else 0
    except KeyboardInterrupt:
        cancel = shlex.join(batch.SCHEDULERS[scheduler].cancel_command(job.id))
        say(f"job {job.id} goes on; end it with: {cancel}")
        raise
    if status and args.snapshot:
        submitted.recover_outputs(cwd, f"{scheduler} {job.id}")
    return status


def _check_batch_launch(launch: LaunchOptions, scheduler: str, counts: range | None) -> None:
    """Refuse now what a job of so many hosts could only refuse, or hang on, after its wait."""
    hosts = max(counts) if counts else None
    handover.check_direct(launch)
    check_starter(launch.starter, scheduler, direct=bool(launch.direct))
    if named := launch.given(_NAMED_HOSTS):
        raise UsageError(f"{scheduler} picks the hosts; drop {named[0]}, or use torchcrew launch")
    if reason := handover.needs_torchrun(launch):
        handover.torchrun_command(launch, Command("program"), reason)
        if (hosts or 1) > 1:
            raise UsageError(
                f"{reason}, and torchrun needs a copy on each host. Drop that option, or write a "
                "batch script with srun before the launch"
            )
    if hosts and (launch.min_nodes or launch.node_count or 1) > hosts:
        raise UsageError(
            f"--nnodes {launch.nnodes} is more than the {hosts} host(s) that the -o options ask "
            "for; give the number once"
        )
    layout = plan.layout(launch)
    used = layout.hosts or (hosts if len(counts or ()) == 1 else None)
    if layout.total and used and not (launch.min_nodes or isinstance(layout.per_host, str)):
        rank_counts(layout, [HostResources("")] * min(used, layout.total))


def serve(argv: list[str]) -> int:
    parser = launch_parser(
        "serve",
        "Reserve hosts and import torch on them, so that torchcrew run starts at once. COMMAND "
        "and the options of a launch become the defaults of each run.",
        "[COMMAND...]",
        refused=NEVER_SERVED,
    )
    job = parser.add_argument_group("the job")
    job.add_argument("--scheduler", choices=SCHEDULERS, help="default: local, or ssh with hosts")
    _add_batch_options(job)
    job.add_argument(
        "--idle-timeout",
        type=seconds,
        default=3600,
        metavar="SECONDS",
        help="end the job after this long without a run (3600; 0 is never)",
    )
    add_job_option(parser)
    args = parse_launch(parser, argv)
    options = served_options(args)
    scheduler = args.scheduler or ("ssh" if options.given(_NAMED_HOSTS) else "local")
    cfg = {**_scheduler_options(args.scheduler_options), "setup": args.setup}
    app = App(options.without("dry_run"))
    request = JobRequest(new_name(), app, scheduler, cfg, args.idle_timeout)
    if options.dry_run:
        print(request.describe())
        return 0
    status = request.serve(args.job).status()
    where = f" --job {args.job}" if args.job else ""
    say(
        f"job {status.job_id or status.name} is ready on {', '.join(status.hosts)}. "
        f"Use it with torchcrew run{where}, and end it with torchcrew stop{where}"
    )
    return 0
