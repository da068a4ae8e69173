"""For how long each rank has done no work, so that --stall-timeout spares one that is only slow."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from torchcrew.agent.movement import DUMP_SECONDS, POLLING_SHARE, reading_interval
from torchcrew.agent.rank import RankProcess
from torchcrew.system import work


class _Reading(NamedTuple):
    """The counters of one rank and its descendants."""

    time: float
    threads: dict[int, work.ThreadWork]
    tcp_bytes: dict[int, int]


async def count_idle_seconds(ranks: Sequence[RankProcess], timeout: float, store_port: int) -> None:
    """Keep each rank's `idle` up to date. Polling is no work, even in the main thread."""
    interval, before = reading_interval(timeout), dict[int, _Reading]()
    while True:
        live = [rank for rank in ranks if rank.pid and not rank.gone]
        after = await asyncio.to_thread(_read, [rank.pid for rank in live], store_port)
        for rank in live:
            old, new = before.get(rank.pid), after.get(rank.pid)
            # Counted, since the clock runs on while a job is suspended.
            is_idle = old and new and not _has_worked(rank, old, new)
            rank.idle = rank.idle + interval if is_idle else 0.0
        before = after
        await asyncio.sleep(interval)


def _read(ranks: list[int], store_port: int) -> dict[int, _Reading]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    families = {rank: [rank] for rank in ranks}
    for family in families.values():
        for pid in family:  # It grows meanwhile.
            family += children.pop(pid, [])
    files = {rank: work.open_files(family) for rank, family in families.items()}
    carried = work.tcp_bytes(set[str]().union(*files.values()), except_port=store_port) or {}
    return {
        rank: _Reading(
            time.monotonic(),
            work.thread_work(family) or _process_work(family),
            {inode: size for inode, size in carried.items() if f"socket:[{inode}]" in files[rank]},
        )
        for rank, family in families.items()
    }


def _process_work(pids: list[int]) -> dict[int, work.ThreadWork]:
    """Outside Linux, only each process's CPU time is known."""
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            found[pid] = work.ThreadWork(b"S", sum(psutil.Process(pid).cpu_times()[:2]), 0, 0)
    return found


def _has_worked(rank: RankProcess, before: _Reading, after: _Reading) -> bool:
    if after.tcp_bytes != before.tcp_bytes or after.threads.keys() != before.threads.keys():
        return True
    most = POLLING_SHARE * (after.time - before.time)
    # To show its stack, a rank that holds the GIL has written it to us.
    writer = rank.pid if rank.dumped_at > before.time - DUMP_SECONDS else None
    return any(
        (now._replace(done=was.done) if thread == writer else now).has_worked_since(was, most)
        for thread, now in after.threads.items()
        for was in [before.threads[thread]]
    )
