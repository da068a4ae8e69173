"""torchcrew doctor: check each host's set-up, and suggest remedies."""

import os
import signal
import sys

from torchcrew.checks.check import show
from torchcrew.checks.doctor import Examination
from torchcrew.checks.runner import checked_layout
from torchcrew.cli.check_options import parse_check
from torchcrew.client.hub import new_name
from torchcrew.client.options import plan
from torchcrew.client.options.launch import Options
from torchcrew.errors import UsageError
from torchcrew.protocol.spec import HubConfig

DESCRIPTION = "Check this machine, or each host of the list or of the Slurm or PBS job around it."


def main(argv: list[str]) -> int:
    options = parse_check("doctor", DESCRIPTION, argv)
    examination = _plan(options)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # Unwind, to remove our marker file.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    examination.gather()
    details = {"hosts": examination.hosts, "ranks": examination.ranks}
    return show(examination.checks(), details, as_json=options.json)


def _plan(options: Options) -> Examination:
    env, folder = dict(os.environ), plan.working_directory()
    plan.named_hosts(options)  # A bad list is bad usage. A bad job is a finding.
    try:
        config = plan.placement(options, env)
    except UsageError as error:
        if options.nnodes or options.starter:
            raise
        here = HubConfig(name=new_name())
        return Examination(here, env, folder, interface=options.iface, unplaced=str(error))
    return Examination(config, env, folder, checked_layout(options, config), options.iface)
