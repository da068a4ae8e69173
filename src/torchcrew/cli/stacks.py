"""torchcrew stacks: where every rank of a live run is."""

from torchcrew.client.hub import request
from torchcrew.client.jobs.live import add_run_choice, chosen_run
from torchcrew.client.options.parser import Parser
from torchcrew.diagnosis.report import describe
from torchcrew.protocol import messages as m
from torchcrew.text import counted


def main(argv: list[str]) -> int:
    parser = Parser("stacks", "Show each rank's Python stack, with identical ones grouped.")
    add_run_choice(parser)
    args = parser.parse_args(argv)
    with chosen_run(args.run, args.job) as (status, channel):
        snapshots = request(channel, m.GetStacks(), m.Stacks).snapshots
    print(f"{status.command}: {counted(status.world_size, 'rank')} on {', '.join(status.hosts)}")
    print("\n".join(describe(snapshots)) or "The run has just ended.")
    return 0
