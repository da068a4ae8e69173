"""The table of features that rest on private names of torch, and which of them this torch has.

Importing this loads no torch. Asking about a feature imports the modules that it names.
"""

import functools
import inspect
import pkgutil
from enum import Enum


class Feature(Enum):
    """A feature: what the user loses without it, and then the names that it needs.

    A name is written "module:attribute.attribute". A function's may end in "(a, b)", the
    parameters that we pass or read by name. In "x | y", either will do.
    """

    GROUP_LIST = (
        "process groups keep their sockets and threads until the process exits",
        "torch.distributed.distributed_c10d:_world.pg_map",
    )
    CHECKPOINT_INDEX = (
        "a Checkpointer refuses to save and to restore",
        "torch.serialization:_get_layout",
        "torch.distributed.checkpoint.filesystem:_StorageInfo(relative_path)",
        "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
    )
    FLIGHT_RECORDER = (
        "stall reports come from stacks alone, and miss waits in backward and on a device",
        " | ".join(
            f"torch._C._distributed_c10d:_dump_{name}_trace" for name in ("fr", "nccl", "xccl")
        ),
        "torch.distributed.distributed_c10d:_world.pg_names",
        "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    )
    RECORDER_SERVER = (
        "a rank that holds the GIL while it waits is not seen to wait",
        "torch._C._distributed_c10d:_WorkerServer",
    )
    GROUP_HOOK = (
        "a script's own groups time out during a pause in the debugger, and can hang at its exit",
        "torch.distributed.distributed_c10d:_new_process_group_helper"
        "(global_ranks_in_group, store, group_name, timeout)",
    )
    OWN_PORT = (
        "a script that sets its own MASTER_PORT waits for a store that nobody hosts",
        "torch.distributed.rendezvous:_create_c10d_store(hostname, port)",
    )
    COMPILER_PRELOAD = (
        "each rank's first optimizer takes longer to build",
        "torch._dynamo.config:debug_dir_root",
    )

    def __init__(self, loss: str, *needs: str) -> None:
        self.loss = loss
        self.needs = needs

    @property
    def title(self) -> str:
        """The name in a sentence, as in "flight recorder"."""
        return self.name.lower().replace("_", " ")


def available(feature: Feature) -> bool:
    """Whether this torch has all that `feature` needs. Only the first call looks."""
    return not lacking(feature)


@functools.cache
def lacking(feature: Feature) -> tuple[str, ...]:
    """The names that `feature` needs and this torch lacks."""
    return tuple(need for need in feature.needs if not any(map(_exists, need.split(" | "))))


def missing() -> list[Feature]:
    """The features that this torch cannot offer. This imports much of torch."""
    return [feature for feature in Feature if not available(feature)]


def _exists(need: str) -> bool:
    name, _, parameters = need.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(name)
        return not parameters or {*parameters.split(", ")} <= {*inspect.signature(found).parameters}
    except Exception:  # noqa: BLE001 (a module of a changed torch may raise anything on import)
        return False
