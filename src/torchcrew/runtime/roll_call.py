"""How the ranks agree on a plan in torch's store, before any group exists."""

import json
import os
from datetime import timedelta

import torch.distributed as dist

from torchcrew.errors import PeerLost, UsageError
from torchcrew.runtime.roster import RankAssignment, Report, plan, report_from_json, report_to_json
from torchcrew.runtime.waiting import polls

_OPEN = "torchcrew/open"  # Holds the key prefix of the roll call in progress, or nothing.


def roll_call(
    store: dist.Store, rank: int, report: Report, timeout: timedelta
) -> tuple[dist.Store, RankAssignment]:
    """Wait for all ranks. Returns a part of the store that nobody has used, and this rank's place.

    torchrun's store outlives a restart, with the dead ranks' keys in it, and its agents may count
    restarts differently. So rank 0 draws a new prefix, and withdraws it before it answers: a
    prefix that a rank finds on offer has no old answers under it.
    """
    if rank == 0:
        prefix = _call_roll(store, report, timeout)
    else:
        prefix = _answer_roll(store, rank, report, timeout)
    answer = json.loads(store.get(f"{prefix}/place/{rank}"))
    if "error" in answer:
        _leave_together(store, prefix, rank, report.world_size)
        raise (PeerLost if answer["late"] else UsageError)(answer["error"])
    return dist.PrefixStore(prefix, store), RankAssignment(**answer)


def _call_roll(store: dist.Store, own: Report, timeout: timedelta) -> str:
    prefix = f"torchcrew/{os.urandom(8).hex()}"
    ranks = range(own.world_size)
    keys = [f"{prefix}/report/{rank}" for rank in ranks]
    store.set(keys[0], json.dumps(report_to_json(own)))
    store.set(_OPEN, prefix)

    def absent() -> str:
        return _names([rank for rank in ranks if not store.check([keys[rank]])], own.world_size)

    try:
        waiting = polls(timeout, lambda: f"setup() is still waiting for {absent()}")
        if not any(store.check(keys) for _ in waiting):
            raise PeerLost(_absence(absent(), timeout))
        reports = [report_from_json(json.loads(text)) for text in store.multi_get(keys)]
        answers = [json.dumps(vars(place)) for place in plan(reports)]
    except (UsageError, PeerLost) as error:
        answers = [json.dumps({"error": str(error), "late": isinstance(error, PeerLost)})]
        answers *= own.world_size
    store.set(_OPEN, "")
    places = [f"{prefix}/place/{rank}" for rank in ranks]
    store.multi_set(places, answers)  # type: ignore[attr-defined]
    return prefix


def _answer_roll(store: dist.Store, rank: int, report: Report, timeout: timedelta) -> str:
    joined = ""
    for _ in polls(timeout + timedelta(seconds=1)):  # Rank 0 knows better who is missing.
        offered = store.compare_set(_OPEN, "", "").decode()  # A read that does not wait.
        if joined and store.check([f"{joined}/place/{rank}"]):
            return joined
        if offered and offered != joined:
            store.set(f"{offered}/report/{rank}", json.dumps(report_to_json(report)))
            joined = offered
    raise PeerLost(_absence(_names([] if joined else [0], report.world_size), timeout))


def _leave_together(store: dist.Store, prefix: str, rank: int, size: int) -> None:
    """Rank 0 may host the store, so it stays a moment for the others to read the error."""
    store.add(f"{prefix}/left", 1)
    if rank == 0:
        any(store.add(f"{prefix}/left", 0) >= size for _ in polls(timedelta(seconds=2)))


def _names(absent: list[int], size: int) -> str:
    from torchcrew.text import rank_list

    return f"{rank_list(absent)} of {size}" if absent else "some ranks"


def _absence(who: str, timeout: timedelta) -> str:
    return (
        f"{who} did not call setup() within {timeout.total_seconds():g} s: check "
        "that all were started and are alive, and that the world size is right, or raise `timeout`"
    )
