"""Let ranks that outnumber the GPUs share them over NCCL, unless SHARE_GPUS is 0.

NCCL refuses two ranks on one GPU of one host. With an NCCL_HOSTID each they count as different
hosts, and talk over sockets. A forked rank has its own variables only after the fork, so this one
is set when the process starts CUDA.
"""

import os
import sys

from after_torch import after_torch


def _name_host():
    outnumber = (
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > sys.modules["torch"].cuda.device_count()
    )
    if outnumber and os.environ.get("SHARE_GPUS") != "0":
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_NET", "Socket")


after_torch(lambda: sys.modules["torch"].cuda._lazy_call(_name_host))
