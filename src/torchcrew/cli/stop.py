"""torchcrew stop: release a served job's hosts."""

from torchcrew.client.jobs.job import load
from torchcrew.client.jobs.live import add_job_option
from torchcrew.client.options.parser import Parser
from torchcrew.text import say


def main(argv: list[str]) -> int:
    parser = Parser("stop", "End the served job and any run on it, and release its hosts.")
    add_job_option(parser)
    load(parser.parse_args(argv).job).stop()
    say("the job has ended")
    return 0
