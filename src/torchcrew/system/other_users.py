"""Refusing a store that other users of this host could reach, where no gate can keep them out."""

import os
import sys
from collections.abc import Mapping

from torchcrew.errors import UsageError
from torchcrew.system import gate

# The ids of people's accounts. Lower ones are the system's services, and the rest are `nobody`.
_PEOPLE = range(501 if sys.platform == "darwin" else 1000, 2**31 - 1)
_NOBODY = 65534


def refuse_open_store(env: Mapping[str, str]) -> None:
    if env.get("TORCHCREW_OPEN_STORE") == "1" or gate.is_possible():
        return
    import psutil

    for process in psutil.process_iter(["uids"]):
        uid = process.info["uids"] and process.info["uids"].real
        if uid and uid in _PEOPLE and uid not in (os.getuid(), os.geteuid(), _NOBODY):
            raise UsageError(
                f"another user (uid {uid}) runs programs on this host, and its system cannot keep "
                "them out of torch's store, through which they could run code in the ranks. Use a "
                "host of your own or Linux 4.5 or later, or if you trust all users here, set "
                "TORCHCREW_OPEN_STORE=1"
            )
