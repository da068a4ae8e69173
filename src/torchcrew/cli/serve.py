"""torchcrew serve: reserve hosts and keep torch loaded on them."""

from torchcrew.cli.batch_options import add_batch_options, scheduler_options
from torchcrew.client.jobs.live import add_job_option
from torchcrew.client.jobs.serve import SCHEDULERS, JobRequest, serve
from torchcrew.client.options.launch import launch_parser, launch_words, seconds
from torchcrew.text import say

_NOT_FOR_RUNS = ("scheduler", "scheduler_options", "setup", "job", "idle_timeout", "dry_run")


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
    ours = parser.parse_only(argv, _NOT_FOR_RUNS)
    words = launch_words(parser, argv, _NOT_FOR_RUNS)
    has_hosts = any(dest in ("hosts", "hostfile") for dest, _ in parser.options(words))
    scheduler = ours.scheduler or ("ssh" if has_hosts else "local")
    cfg = {**scheduler_options(ours.scheduler_options), "setup": ours.setup}
    if ours.dry_run:
        print(JobRequest(words, scheduler, cfg, (), ours.idle_timeout).describe())
        return 0
    status = serve(
        words, scheduler, cfg, state_path=ours.job, idle_timeout=ours.idle_timeout
    ).status()
    where = f" --job {ours.job}" if ours.job else ""
    say(
        f"job {status.job_id or status.name} is ready on {', '.join(status.hosts)}. "
        f"Use it with torchcrew run{where}, and end it with torchcrew stop{where}"
    )
    return 0
