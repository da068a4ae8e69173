"""How the ranks agree on a coming call of `autosave`, while none of them waits for another.

A thread of each rank talks to the group's key-value store, so there is no collective that a rank
could be left alone in. Any rank may open a round. Each then bids a call that it has yet to make,
and the highest bid is agreed. A rank never passes its own bid while the round is open: if it gets
there first it calls the round off, and another follows. The store keeps only the first of the two
outcomes, so all ranks see the same. A call that the loop never reaches is simply not made.
"""

import _thread
import atexit
import os
import signal
import threading
import time
import uuid
from collections import deque
from contextlib import suppress

import msgspec
import torch.distributed as dist

from torchcrew.errors import UsageError
from torchcrew.runtime import groups, preemption
from torchcrew.text import say
from torchcrew.torch_private.groups import store_of

_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.01  # Between two looks at the store.
_LOOKS_A_SECOND = 5000  # By all ranks together, at most.
_LEAD_LOOKS = 5  # A bid leaves the other ranks the time of so many idle looks to answer.
_MOST_DOUBLINGS = 6
_STOP_SECONDS = 2.0  # After a signal, a call waits this long for the outcome, to save sooner.
_ALONE_SECONDS = 60.0
_LEAVING_SECONDS = 1.0
_CALLED_OFF = b"null"


class Bid(msgspec.Struct, frozen=True, array_like=True):
    """A call, counted from this process's first, and what is to happen there."""

    call: int = 0
    signal: int = 0  # Save and exit, for this signal.
    due: frozenset[int] = frozenset()  # The numbers of the schedules whose save is due.

    def __or__(self, other: "Bid") -> "Bid":
        return Bid(max(self.call, other.call), max(self.signal, other.signal), self.due | other.due)


class Agreement:
    """This rank's part, for as long as `group` is the default one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.owner = group, os.getpid()
        self._rank, self._size = group.rank(), group.size()
        self._changed = threading.Condition()  # Never held during a request to the store.
        self._wake, self._ended = threading.Event(), threading.Event()
        self._calls = 0
        self._times: deque[float] = deque(maxlen=64)  # Of the latest calls.
        self._due: set[int] = set()
        self._bid: int | None = None  # In the open round.
        self._held_since: float | None = None  # The script is in a call that awaits an outcome.
        self._agreed: dict[int, Bid] = {}
        self._joined = self._stopping = self._closing = False
        self._alone = 0.0  # Seconds of training before all ranks had made a call.
        self._lost = ""
        # Not a threading.Thread, which a script that joins all threads would wait for.
        _thread.start_new_thread(self._run, ())
        atexit.register(self.close)

    def propose(self, schedule: int) -> None:
        """Ask for a call from which this schedule's save is due on every rank."""
        with self._changed:
            self._due.add(schedule)
        self._wake.set()

    def arrive(self) -> Bid:
        """Count a call, and return what has been agreed for it."""
        now = time.monotonic()
        with self._changed:
            self._calls += 1
            if not self._joined and self._times:  # A long gap may be a pause of the whole run.
                self._alone += min(now - self._times[-1], 1.0)
            self._times.append(now)
            at_bid = self._bid is not None and self._calls >= self._bid
            if (at_bid or self._signal()) and not self._ended.is_set():
                self._held_since = now
                self._wake.set()
                self._changed.wait_for(lambda: self._held_since is None)
            agreed = self._agreed.pop(self._calls, Bid())
        if self._alone > _ALONE_SECONDS and not self._joined and not self._ended.is_set():
            raise UsageError(
                f"rank {self._rank} has called autosave {self._calls} times, and some other rank "
                "never has, so nothing can be saved. Call it on every rank, after each step"
            )
        if self._lost:
            say(
                f"rank {self._rank} cannot reach the ranks' store ({self._lost}), so autosave no "
                "longer saves by the clock or on a signal. Start the run again to mend that"
            )
            self._lost = ""
        return agreed

    def close(self) -> None:
        """End the thread, which must not be inside torch when the interpreter shuts down."""
        if self.owner == os.getpid():
            self._closing = True
            self._wake.set()
            self._ended.wait(2 * _LEAVING_SECONDS)

    def _signal(self) -> int:
        """One that this rank has received, while no stop is agreed."""
        return 0 if self._stopping else preemption.received()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if (store := store_of(self.group)) is None:
                self._lost = "this torch does not tell where it is"
            elif own := self._join(dist.PrefixStore("torchcrew/autosave", store)):
                self._take_part(own)
                self._leave(own)
        except RuntimeError as error:
            self._lost = str(error).partition("\n")[0]
        finally:
            with self._changed:
                self._ended.set()
                self._release()

    def _join(self, store: dist.Store) -> dist.Store | None:
        """An unused part of the store, once every rank has it. None if this rank ends first.

        torchrun's store outlives a restart, so rank 0 draws a prefix and answers each ticket.
        """
        prefix, answered = uuid.uuid4().hex, 0
        ticket, own = store.add("tickets", 1), None
        while not self._closing:
            if self._rank == 0:
                issued = store.add("tickets", 0)
                for number in range(answered, issued):
                    store.set(f"ticket/{number + 1}", prefix)
                answered = issued
            if own is None and store.check([f"ticket/{ticket}"]):
                own = dist.PrefixStore(store.get(f"ticket/{ticket}").decode(), store)
                own.add("joined", 1)
            if own is not None and own.add("joined", 0) == self._size:
                self._joined = True
                break
            with self._changed:
                if self._has_waited(_STOP_SECONDS):
                    self._release()
            self._pause(_BUSY_SECONDS)
        return own

    def _take_part(self, store: dist.Store) -> None:
        """In one round after another, until some rank ends."""
        number = failures = 0
        while not self._is_over(store):
            current = dist.PrefixStore(str(number), store)
            if self._due or self._signal() or current.check(["bids"]):
                failures = 0 if self._round(store, current, failures) else failures + 1
                number += 1
            else:
                self._pause(_IDLE_SECONDS)

    def _round(self, store: dist.Store, current: dist.Store, failures: int) -> bool:
        """Bid, and wait for the outcome. Returns whether a call was agreed."""
        if number := self._signal():
            current.set("urgent", "1")
        urgent = current.check(["urgent"])
        with self._changed:
            self._bid = self._next_call() if urgent else self._later_call(failures)
            bid = Bid(self._bid, number, frozenset(self._due))
        current.append("bids", msgspec.json.encode(bid) + b"\n")  # type: ignore[attr-defined]
        if current.add("count", 1) == self._size:
            highest = bid
            for other in msgspec.json.Decoder(Bid).decode_lines(current.get("bids")):
                highest |= other
            current.compare_set("outcome", "", msgspec.json.encode(highest).decode())
        while not current.check(["outcome"]):
            if self._has_waited(_STOP_SECONDS if urgent else 0) or self._is_over(store):
                current.compare_set("outcome", "", _CALLED_OFF.decode())
            else:
                self._pause(_BUSY_SECONDS)
        outcome = msgspec.json.decode(current.get("outcome"), type=Bid | None)
        with self._changed:
            if outcome:
                self._agreed[outcome.call] = self._agreed.get(outcome.call, Bid()) | outcome
                self._due -= outcome.due
                self._stopping |= bool(outcome.signal)
            self._release()
        return outcome is not None

    def _next_call(self) -> int:
        return self._calls + (self._held_since is None)

    def _later_call(self, failures: int) -> int:
        """One that this rank is unlikely to reach before the others have answered."""
        if len(times := self._times) < 2:
            return self._calls + 1
        pace = max((times[-1] - times[0]) / (len(times) - 1), 1e-6)
        lead = _LEAD_LOOKS * self._seconds(_IDLE_SECONDS) + min(time.monotonic() - times[-1], pace)
        return self._calls + ((1 + int(lead / pace)) << min(failures, _MOST_DOUBLINGS))

    def _has_waited(self, seconds: float) -> bool:
        since = self._held_since
        return since is not None and time.monotonic() - since >= seconds

    def _release(self) -> None:
        self._bid = self._held_since = None
        self._changed.notify_all()

    def _is_over(self, store: dist.Store) -> bool:
        return self._closing or store.add("left", 0) > 0

    def _leave(self, store: dist.Store) -> None:
        """The store may end with rank 0, and torch prints a trace on a rank that then asks it."""
        store.add("left", 1)
        if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            deadline = time.monotonic() + _LEAVING_SECONDS
            with suppress(RuntimeError):
                while store.add("left", 0) < self._size and time.monotonic() < deadline:
                    time.sleep(_BUSY_SECONDS)

    def _seconds(self, least: float) -> float:
        return max(least, self._size / _LOOKS_A_SECOND)

    def _pause(self, seconds: float) -> None:
        self._wake.wait(self._seconds(seconds))
        self._wake.clear()


_current: Agreement | None = None


def current_agreement() -> Agreement:
    """The one that all Checkpointers of this process share."""
    global _current
    group = groups.world()
    if _current is None or (_current.group, _current.owner) != (group, os.getpid()):
        if _current:
            _current.close()
        _current = Agreement(group)
    return _current
