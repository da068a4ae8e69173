"""Whether a run's ranks can be forks of a template, as far as its spec tells."""

from torchcrew.protocol.spec import ANYTHING, RunSpec
from torchcrew.system.import_env import matters_in_script


def why_no_fork(spec: RunSpec) -> str:
    return changed_above_torch(spec) if can_fork(spec) else "each rank is a new process"


def can_fork(spec: RunSpec) -> bool:
    return spec.fork and spec.command.kind != "program" and not spec.command.python_flags


def changed_above_torch(spec: RunSpec) -> str:
    for name, before in spec.changing.items():
        if "torch" not in before and (name == ANYTHING or matters_in_script(name, ())):
            what = "its environment" if name == ANYTHING else name
            return f"the script may change {what} before it imports torch"
    return ""
