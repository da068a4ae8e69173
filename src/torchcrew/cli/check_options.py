"""The options that doctor and test share."""

from torchcrew.client.options.launch import Options, add_placement_options
from torchcrew.client.options.parser import Parser


def parse_check(command: str, description: str, argv: list[str]) -> Options:
    parser = Parser(command, f"{description} The exit status is 1 if a check fails.")
    add_placement_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser.parse_args(argv)
