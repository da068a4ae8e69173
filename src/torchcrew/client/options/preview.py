"""What --dry-run says of a run."""

import shlex

from torchcrew.protocol.spec import RunSpec, unpack


def describe_run(spec: RunSpec) -> list[str]:
    command = shlex.join(spec.command.words())
    return [*describe_preload(spec), f"folder: {spec.cwd}", f"run:    {command}"]


def describe_preload(spec: RunSpec) -> list[str]:
    from torchcrew.agent.forking import why_no_fork
    from torchcrew.agent.preload_plan import PreloadPlan

    plan = PreloadPlan(spec, unpack(spec.env))
    cause = why_no_fork(plan.spec)
    return [f"preload: nothing, since {cause}"] if cause else plan.describe()
