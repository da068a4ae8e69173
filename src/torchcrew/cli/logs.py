"""torchcrew logs: the output of a served job's latest run."""

from torchcrew.client.hub import HubLost, refusal
from torchcrew.client.jobs.job import connection, load
from torchcrew.client.jobs.live import add_job_option
from torchcrew.client.options.parser import Parser
from torchcrew.client.terminal.display import Display
from torchcrew.protocol import messages as m
from torchcrew.protocol.channel import Closed, HubChannel


def main(argv: list[str]) -> int:
    parser = Parser("logs", "Show the last 2 MB of output of the served job's latest run.")
    add_job_option(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    args = parser.parse_args(argv)
    with connection(load(args.job)) as channel:
        display = Display(lambda: None, most_pending=64)
        try:
            channel.send(m.GetLogs(args.follow))
            _show(channel, display)
        except Closed as error:
            raise HubLost(str(error)) from None
        finally:
            display.close(None)
    return display.status


def _show(channel: HubChannel, display: Display) -> None:
    while not display.failure:
        match message := channel.receive(0.5):
            case m.Output() | m.Started():
                display.show(message)
            case m.Failed():
                display.show(message.report)
            case m.Stalled():
                display.show(message.report.text + "\n")
            case m.Notice():
                display.show(f"torchcrew: {message.text}\n")
            case m.Refusal():
                raise refusal(message)
            case m.Done():
                return
