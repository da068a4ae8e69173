"""torchcrew doctor and torchcrew test: the commands that check a machine or a cluster."""

import os
import signal
import sys
from contextlib import closing

from torchcrew.checks import training
from torchcrew.checks.check import Check, show
from torchcrew.checks.doctor import CheckRunner, Doctor, checked_layout
from torchcrew.client.hub_start import new_name
from torchcrew.client.options import plan
from torchcrew.client.options.launch import (
    PLACEMENT,
    LaunchOptions,
    add_launch_options,
    launch_options,
)
from torchcrew.client.options.parser import Parser
from torchcrew.cluster.device_choice import read_request
from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.protocol.spec import HubConfig

_DOCTOR = "Check this machine, or each host of the list or of the Slurm or PBS job around it."
_TEST = (
    "Train a small model on at least two ranks of this machine, or of the list or the Slurm or PBS "
    "job around it, and time their communication."
)


def doctor(argv: list[str]) -> int:
    options, as_json = _parse("doctor", _DOCTOR, argv)
    run = _plan_doctor(options)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # Unwind, to remove our marker file.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run.gather()
    return show(run.checks(), {"hosts": run.hosts, "ranks": run.ranks}, as_json=as_json)


def test(argv: list[str]) -> int:
    options, as_json = _parse("test", _TEST, argv)
    env = dict(os.environ)
    read_request(env)  # A wrong device or backend is bad usage.
    config = plan.placement(options, env)
    layout = checked_layout(options, config)
    try:
        with closing(CheckRunner(config, env)) as runner:
            ranks = runner.probe_ranks("train", layout, options.iface)
    except TorchcrewError as error:
        culprit = getattr(error, "host", None)
        remedy = "Run torchcrew doctor with the same options"
        failure = Check("run", "fail", str(error), remedy, (culprit,) if culprit else ())
        return show([failure], {"figures": {}, "ranks": []}, as_json=as_json)
    checks = training.checks(ranks, name_hosts=len(config.hosts) > 1)
    return show(checks, {"figures": training.figures(ranks), "ranks": ranks}, as_json=as_json)


def _parse(command: str, description: str, argv: list[str]) -> tuple[LaunchOptions, bool]:
    """The options, and whether to print JSON."""
    parser = Parser(command, f"{description} The exit status is 1 if a check fails.")
    add_launch_options(parser, PLACEMENT)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    return launch_options(vars(args)), args.json


def _plan_doctor(options: LaunchOptions) -> Doctor:
    env, folder = dict(os.environ), plan.working_directory()
    plan.named_hosts(options)  # A bad list is bad usage. A bad job is a finding.
    try:
        config = plan.placement(options, env)
    except UsageError as error:
        if options.nnodes or options.starter:
            raise
        here = HubConfig(name=new_name())
        return Doctor(here, env, folder, interface=options.iface, placement_error=str(error))
    return Doctor(config, env, folder, checked_layout(options, config), options.iface)
