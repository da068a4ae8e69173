"""torchcrew stacks and debug: the commands that look into a live run from another terminal."""

import sys
from argparse import RawDescriptionHelpFormatter
from contextlib import suppress

from torchcrew.cli.run_choice import add_run_choice, chosen_run
from torchcrew.client.hub import request
from torchcrew.client.options.parser import Parser
from torchcrew.client.run import read_stdin
from torchcrew.client.terminal.debugger import HELP, Debugger
from torchcrew.diagnosis.report import describe
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import HubChannel, readable
from torchcrew.protocol.errors import HubLost
from torchcrew.text import counted


def stacks(argv: list[str]) -> int:
    parser = Parser("stacks", "Show each rank's Python stack, with identical ones grouped.")
    add_run_choice(parser)
    args = parser.parse_args(argv)
    with chosen_run(args.run, args.job) as (status, channel):
        snapshots = request(channel, m.GetSnapshots(), m.Snapshots).snapshots
    print(f"{status.command}: {counted(status.world_size, 'rank')} on {', '.join(status.hosts)}")
    print("\n".join(describe(snapshots)) or "The run has just ended.")
    return 0


def debug(argv: list[str]) -> int:
    parser = Parser(
        "debug", "Attach to ranks that are paused at breakpoint(), or by --post-mortem."
    )
    parser.epilog, parser.formatter_class = f"at its prompt:\n{HELP}", RawDescriptionHelpFormatter
    add_run_choice(parser)
    args = parser.parse_args(argv)
    with chosen_run(args.run, args.job, paused_first=True) as (_, channel), suppress(HubLost):
        if _debug_session(channel):
            return 0
    _write("\nThe run has ended.\n")
    return 0


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _debug_session(channel: HubChannel) -> bool:
    """True when the user leaves, and False when the run ends."""
    debugger, greeted = Debugger(channel.send, _write, foreground=False), False
    channel.send(m.Attach())
    while not debugger.finished:
        while message := channel.receive(0):
            if isinstance(message, m.Prompt | m.Resumed):
                debugger.on_event(message)
            elif isinstance(message, m.Done) and not greeted:  # All paused ranks have been told.
                greeted = True
                debugger.greet()
            elif isinstance(message, m.Ended):
                return False
        if greeted:
            debugger.on_time()
        typing = [0] if greeted and debugger.wants_input else []
        if not debugger.finished and 0 in readable([channel.fileno(), *typing], 0.1):
            debugger.on_input(read_stdin())
    return True
