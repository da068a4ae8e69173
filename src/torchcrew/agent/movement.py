"""Whether anything moves in this host's ranks, seen from outside, so that no GIL is needed."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from torchcrew.agent.rank import RankProcess
from torchcrew.agent.streams import Send
from torchcrew.protocol import messages as m
from torchcrew.system import nvml, work

_LEAST_INTERVAL, _MOST_INTERVAL = 0.1, 2.0
# Of a CPU. Less is what a thread uses that only polls, as those of Gloo, NCCL and tqdm do.
POLLING_SHARE = 0.02
DUMP_SECONDS = 0.5
_DEVICE_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")


class _Reading(NamedTuple):
    """The counters of the ranks and of all that they have started."""

    time: float
    threads: dict[int, work.ThreadWork]
    tcp_bytes: dict[int, int] | None
    device_may_work: bool


class MovementWatch:
    """Tells the hub when nothing has moved for `report_after` seconds, and when it moves again.

    In doubt a rank moves. `is_held` says that unread output holds the ranks back.
    """

    def __init__(
        self,
        ranks: Sequence[RankProcess],
        report_after: float,
        store_port: int,
        is_held: Callable[[], object],
        send: Send,
    ) -> None:
        self._ranks, self._report_after, self._store_port = ranks, report_after, store_port
        self._is_held, self._send = is_held, send
        self._main_threads: dict[int, float] = {}  # Their CPU time, by pid.
        self._reading: _Reading | None = None

    async def run(self) -> None:
        interval = reading_interval(self._report_after)
        still, reported = 0.0, False
        while True:
            began = time.monotonic()
            await asyncio.sleep(interval)
            ranks = [rank for rank in self._ranks if not rank.gone]
            moved = await self._has_moved(ranks)
            if any(rank.dumped_at > began - DUMP_SECONDS for rank in ranks):
                continue  # Our own request for a stack has woken it.
            # Counted, since the clock runs on while a job is suspended.
            still = 0.0 if moved else still + interval
            if reported != (still >= self._report_after):
                reported = not reported
                self._send(m.Still(tuple(rank.rank for rank in ranks), still))

    async def _has_moved(self, ranks: Sequence[RankProcess]) -> bool:
        before, self._reading = self._reading, None
        if self._main_thread_has_run(ranks) or self._is_held():
            return True  # The usual case, which costs one small file for each rank.
        after = self._reading = await asyncio.to_thread(self._read, ranks)
        return not (before and after) or _differ(before, after)

    def _main_thread_has_run(self, ranks: Sequence[RankProcess]) -> bool:
        if not (ranks and all(rank.is_monitored for rank in ranks)):
            return True
        before = self._main_threads
        self._main_threads = {rank.pid: work.cpu_seconds(rank.pid, rank.pid) for rank in ranks}
        return not all(self._main_threads.values()) or any(
            self._main_threads[rank.pid] != before.get(rank.pid) and not rank.is_polling
            for rank in ranks
        )

    def _read(self, ranks: Sequence[RankProcess]) -> _Reading | None:
        import psutil

        with suppress(psutil.Error):
            # The template has adopted the ranks' orphans. Its store only answers their polls.
            template = psutil.Process(psutil.Process(ranks[0].pid).ppid())
            family = template.children(recursive=True)
            pids = [each.pid for each in family if each.name() != "torchcrew-store"]
            files = work.open_files(pids)
            return _Reading(
                time.monotonic(),
                work.thread_work(pids),
                work.tcp_bytes(files, except_port=self._store_port),
                _device_may_work(files),
            )
        return None


def reading_interval(limit: float) -> float:
    return min(max(limit / 4, _LEAST_INTERVAL), _MOST_INTERVAL)


def _device_may_work(files: set[str]) -> bool:
    """A rank may use any GPU that it sees. Only NVIDIA's tell their load."""
    if gpus := nvml.gpus():
        return any(gpu.load != 0 for gpu in gpus.values())
    return any(file.startswith(_DEVICE_FILES) for file in files)


def _differ(before: _Reading, after: _Reading) -> bool:
    if after.device_may_work or after.tcp_bytes is None or after.tcp_bytes != before.tcp_bytes:
        return True
    most = POLLING_SHARE * (after.time - before.time)
    return after.threads.keys() != before.threads.keys() or any(
        now.has_worked_since(before.threads[thread], most) for thread, now in after.threads.items()
    )
