"""torchcrew test: train a small model on every rank, and judge the result."""

import os
from contextlib import closing

from torchcrew.checks import outcome
from torchcrew.checks.check import Check, combine, show
from torchcrew.checks.runner import Visit, checked_layout
from torchcrew.cli.check_options import parse_check
from torchcrew.client.options import plan
from torchcrew.cluster.device_choice import check_overrides
from torchcrew.errors import TorchcrewError

DESCRIPTION = (
    "Train a small model on at least two ranks of this machine, or of the list or the Slurm or PBS "
    "job around it, and time their communication."
)


def main(argv: list[str]) -> int:
    options = parse_check("test", DESCRIPTION, argv)
    env = dict(os.environ)
    check_overrides(env)
    config = plan.placement(options, env)
    layout = checked_layout(options, config)
    try:
        with closing(Visit(config, env)) as visit:
            ranks = visit.trial("train", layout, options.iface)
    except TorchcrewError as error:
        culprit = getattr(error, "host", None)
        remedy = "Run torchcrew doctor with the same options"
        failure = Check("run", "fail", str(error), remedy, (culprit,) if culprit else ())
        return show([failure], {"figures": {}, "ranks": []}, as_json=options.json)
    findings = {
        "devices": outcome.devices(ranks, visit.notices),
        "all-reduce": outcome.all_reduce(ranks),
        "loss": outcome.loss(ranks),
        "weights": outcome.weights(ranks),
        "speed": outcome.speed(ranks),
        "slow-hosts": outcome.slow_hosts(ranks),
    }
    several = len(config.hosts) > 1
    checks = [combine(name, found, name_hosts=several) for name, found in findings.items()]
    return show(checks, {"figures": outcome.figures(ranks), "ranks": ranks}, as_json=options.json)
