"""The options that submit and serve pass to a scheduler."""

import argparse
from collections.abc import Sequence

from torchcrew.errors import UsageError


def add_batch_options(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "-o",
        "--option",
        dest="scheduler_options",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of sbatch or qsub, such as time=2:00:00, gpus-per-node=8 or exclusive",
    )
    group.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of bash to run first, such as 'module load cuda'",
    )


def scheduler_options(texts: Sequence[str]) -> dict[str, object]:
    return dict(map(_option, texts))


def _option(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if equals and not value:
        raise UsageError(f"-o {text} has no value; write KEY=VALUE, or KEY alone for a switch")
    switch = {"": True, "true": True, "false": False}
    return key.lstrip("-"), switch.get(value.lower(), value)
