"""A Python rank of --direct on one host. Nothing watches it, but its store is private."""

import os
import sys
from typing import Any, cast

from torchcrew.protocol.spec import Command
from torchcrew.rank import script
from torchcrew.torch_private import c10d_hooks


def main() -> None:
    """Arguments: the command's kind, its target, and its own arguments."""
    kind, target, *args = sys.argv[1:]
    c10d_hooks.keep_store_private(host_privately, int(os.environ["WORLD_SIZE"]))
    script.run(Command(cast(Any, kind), target, tuple(args)))


def host_privately(port: int) -> None:
    from torchcrew.runtime import store  # It imports torch.

    store.host_privately(port)
