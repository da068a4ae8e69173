"""torchcrew submit: a launch as a Slurm or PBS batch job."""

import os
import shlex
import shutil
import sys

from torchcrew.cli.options import add_launch_options, launch_words, parse_launch
from torchcrew.cli.parser import Parser
from torchcrew.client.submit import SubmittedJob, launch_request, submit
from torchcrew.core.errors import UsageError
from torchcrew.schedulers import batch

_NOT_FOR_LAUNCH = {"scheduler", "scheduler_options", "setup", "wait", "dry_run"}


def _parser() -> Parser:
    parser = Parser(
        "submit",
        "Run a launch as a batch job, and print the job's id and its log's path. The job gets "
        "SIGUSR1 before its time limit, and is requeued if the script stops at should_stop().",
        usage="torchcrew submit [options] COMMAND...",
    )
    job = parser.add_argument_group("the batch job")
    job.add_argument(
        "--scheduler", choices=list(batch.SCHEDULERS), help="default: the one that is installed"
    )
    job.add_argument(
        "-o",
        "--option",
        dest="scheduler_options",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of sbatch or qsub, such as time=2:00:00, gpus-per-node=8 or exclusive",
    )
    job.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of bash to run first, such as 'module load cuda'",
    )
    job.add_argument("--wait", action="store_true", help="follow the log, and return the status")
    add_launch_options(parser)
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    args, command = parse_launch(parser, argv)
    if not command:
        parser.error("name what to run, as in: torchcrew submit -o time=1:00:00 train.py")
    if not args.setup:  # A setup line may change the directory, or fetch the code.
        _check_script(command)
    options = dict(map(_option, args.scheduler_options))
    if args.wait and options.keys() & {"array", "a"}:
        raise UsageError("--wait follows one log, and an array has many; drop one of the two")
    scheduler = args.scheduler or batch.installed_scheduler()
    request = launch_request(
        launch_words(parser, argv, _NOT_FOR_LAUNCH),
        command,
        nodes=_nodes(args.nnodes),
        options=options,
        setup=args.setup,
        wait=args.wait,
    )
    if args.dry_run:
        print(batch.describe(scheduler, request))
        return 0
    job = submit(scheduler, request)
    # With --wait, stdout is the job's alone.
    print(f"job: {job.id}\nlog: {job.log}", file=sys.stderr if args.wait else sys.stdout)
    return _wait(job) if args.wait else 0


def _check_script(command: list[str]) -> None:
    """A typing mistake should not cost a wait in the queue."""
    script = command[0]
    if script.endswith(".py") and not (os.path.exists(script) or shutil.which(script)):
        raise UsageError(f"there is no {script} in {os.getcwd()}")


def _option(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if equals and not value:
        raise UsageError(f"-o {text} has no value; write KEY=VALUE, or KEY alone for a switch")
    switch = {"": True, "true": True, "false": False}
    return key.lstrip("-"), switch.get(value.lower(), value)


def _nodes(nnodes: str | None) -> int | None:
    if nnodes is None:
        return None
    least, _, most = nnodes.partition(":")
    if not least.isdecimal() or int(least) == 0 or most not in ("", least):
        raise UsageError(f"--nnodes {nnodes}: a batch job needs one number of hosts, such as 2")
    return int(least)


def _wait(job: SubmittedJob) -> int:
    try:
        return job.follow(sys.stdout.buffer, _say)
    except KeyboardInterrupt:
        cancel = shlex.join(batch.cancel_command(job.scheduler, job.id))
        _say(f"job {job.id} goes on; end it with: {cancel}")
        raise


def _say(text: str) -> None:
    print(f"torchcrew: {text}", file=sys.stderr)
