"""torchcrew serve: reserve hosts and keep torch loaded on them."""

from torchcrew.cli.job import add_job_option
from torchcrew.cli.submit import add_batch_options, scheduler_options
from torchcrew.client.hub import new_name
from torchcrew.client.jobs.serve import SCHEDULERS, JobRequest
from torchcrew.client.options.app import App, served_options
from torchcrew.client.options.launch import launch_parser, parse_launch, seconds
from torchcrew.text import say


def main(argv: list[str]) -> int:
    parser = launch_parser(
        "serve",
        "Reserve hosts and import torch on them, so that torchcrew run starts at once. COMMAND "
        "and the options of a launch become the defaults of each run.",
        "torchcrew serve [options] [COMMAND...]",
    )
    job = parser.add_argument_group("the job")
    job.add_argument("--scheduler", choices=SCHEDULERS, help="default: local, or ssh with hosts")
    add_batch_options(job)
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
    scheduler = args.scheduler or ("ssh" if options.given(("hosts", "hostfile")) else "local")
    cfg = {**scheduler_options(args.scheduler_options), "setup": args.setup}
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
