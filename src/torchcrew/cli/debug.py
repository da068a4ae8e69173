"""torchcrew debug: pdb for the paused ranks of a live run, from another terminal."""

import sys
from contextlib import suppress

from torchcrew.client.jobs.live import add_run_choice, chosen_run
from torchcrew.client.options.parser import Parser
from torchcrew.client.terminal import keyboard
from torchcrew.client.terminal.debugger import HELP, Debugger
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import Closed, HubChannel, readable


def main(argv: list[str]) -> int:
    parser = Parser(
        "debug", "Attach to ranks that are paused at breakpoint(), or by --post-mortem."
    )
    parser.add_verbatim_epilog(f"at its prompt:\n{HELP}")
    add_run_choice(parser)
    args = parser.parse_args(argv)
    with chosen_run(args.run, args.job, paused_first=True) as (_, channel), suppress(Closed):
        _converse(channel)
        return 0
    _write("\nThe run has ended.\n")
    return 0


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _converse(channel: HubChannel) -> None:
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
                raise Closed("the run has ended")
        if greeted:
            debugger.on_time()
        typing = [0] if greeted and debugger.wants_input else []
        if not debugger.finished and 0 in readable([channel.fileno(), *typing], 0.1):
            debugger.on_input(keyboard.read())
