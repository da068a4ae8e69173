"""torchcrew run: one run on a served job."""

import shlex

from msgspec.structs import replace

from torchcrew.client.jobs.job import connection, load, plan_run
from torchcrew.client.jobs.live import add_job_option
from torchcrew.client.options.app import served_options
from torchcrew.client.options.launch import launch_parser, parse_launch
from torchcrew.client.run import Run
from torchcrew.protocol.spec import Streams
from torchcrew.system.processes import STOPPING


def main(argv: list[str]) -> int:
    parser = launch_parser(
        "run",
        "Run on the hosts that torchcrew serve has reserved, with the code and the environment "
        "as they are now. COMMAND and the options default to those given to serve.",
        "torchcrew run [options] [COMMAND...]",
    )
    add_job_option(parser)
    args = parse_launch(parser, argv)
    job = load(args.job)
    options, spec = plan_run(job, served_options(args), {})
    if options.dry_run:
        print(f"folder: {spec.cwd}\nrun:    {shlex.join(spec.command.words())}")
        return 0
    spec = replace(spec, streams=Streams(stdin="forward"))
    with connection(job, sync=True) as channel:
        stopping = options.signals_to_handle or STOPPING
        return Run(channel, spec, as_command=True, stopping=stopping).execute()
