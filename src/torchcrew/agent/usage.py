"""What this host's ranks use of its memory and GPUs. It is read only while `top` asks."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from torchcrew.protocol import messages as m
from torchcrew.system import nvml


async def usage(pids: Mapping[int, int], question: m.GetUsage) -> m.Usage:
    """`pids` are by rank."""
    import psutil

    memory = {}
    for rank, pid in pids.items():
        with suppress(psutil.Error):
            memory[rank] = psutil.Process(pid).memory_info().rss
    return m.Usage(memory, await asyncio.to_thread(nvml.gpus) if question.with_gpus else {})
