"""Which of the batches that a loader has handed out the loop has trained on.

A loader sees only draws. A prefetcher draws a batch some steps early; a loop that accumulates, or
skips a batch, also draws several for one step, and is done with them. They differ in their bursts,
the draws with no autograd work in between: a prefetcher begins with a longer one than those that
follow, and it keeps alive the batches that it holds. Where it is a generator with a queue, the
queue's length says how many those are.
"""

import functools
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Sized
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchcrew.data.callers import Site, call_site, empty_queues
from torchcrew.data.handover import Handover
from torchcrew.data.steps import LoaderStep, on_main_thread
from torchcrew.errors import UsageError
from torchcrew.runtime import shares
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.loaders import autograd_work

_DRAWS_KEPT = 1024
_SITES_KEPT = 12
_STEPS_A_BATCH = 4  # A loader that is drawn from more rarely does not feed the training.


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader."""

    number: int
    epoch: int  # Its number in `epochs`, which differs once an epoch has made two passes.
    site: Site  # Where it was begun.
    steps_before: int  # The optimizer steps that were taken before it.
    generators: dict[str, Any]  # The states of a stream's own, at its start.
    layout: Any = None  # How a stream is read.
    drawn: int = 0
    last_draw: int = 0  # Counted over all passes.
    is_exhausted: bool = False
    is_released: bool = False  # Whether the script has let go of its iterator.
    is_left: bool = False  # Whether the script is done with it, and may close the epoch.


@dataclass(slots=True)
class Draw:
    """A batch that was handed out."""

    number: int
    of_pass: LoaderPass
    step: LoaderStep
    tensors: list["weakref.ref[Any]"]

    def is_alive(self) -> bool:
        return not self.tensors or any(tensor() is not None for tensor in self.tensors)


class Progress:
    """Follows the draws from one loader, and the steps of all optimizers."""

    def __init__(self, trains: bool = False, *, may_begin_training: bool = False) -> None:
        self.steps = 0
        self.may_begin_training = may_begin_training  # Whether an optimizer is known of.
        self.trains = trains  # Whether optimizer steps follow its draws.
        self.refusal: str | None = None  # Raised by the next step.
        self._draws: deque[Draw] = deque(maxlen=_DRAWS_KEPT)
        self._count = self._used = 0
        self._used_by: dict[int, int] = {}  # At each optimizer's latest step.
        self._steps_at_draw = self._work = 0
        self._is_settled = False  # Whether there has been a step since the latest draw.
        self._is_exhausted = False
        self._thread = threading.get_ident()  # The one that draws.
        self._handover: Handover | None = None  # If that is another than the loop's.
        self._burst = 0  # The draws since the latest work.
        self._is_opening = False  # Whether that burst began a pass, with nothing in hand.
        self._opening = 0  # The length of the latest that did.
        self._sites: list[Site] = []  # Of its first draws.
        self._bursts: Counter[int] = Counter()  # The lengths of the others.
        self._steps_by: Counter[int] = Counter()  # By optimizer.
        self.leads = 0  # The steps at which later batches than the loop's were seen to wait.
        self._marks = True
        self._queues: list[Sized] = []  # Those that may be a prefetcher's.
        self._queued_at_end = 0
        self.loop_code: set[CodeType] = set()  # The functions that ran at the first step.
        _watch_optimizers()
        _all.add(self)

    def note_draw(self, a_pass: LoaderPass, step: LoaderStep, batch: Any) -> None:
        self._end_burst()
        if not a_pass.drawn:
            self._note_thread()
            if not (self.steps or self._is_filling_up()):
                self._burst = 0  # Those draws served another end.
            is_idle = self._used == self._count or not self.steps or self._queued() == 0
            if not self._burst and is_idle:
                self._is_opening, self._sites, self._marks = True, [], True
                self._queues = empty_queues()
        self._check_queues()
        a_pass.drawn += 1
        a_pass.last_draw = self._count = self._count + 1
        self._burst += 1
        if self._is_opening and len(self._sites) < _SITES_KEPT:
            self._note_site()
        self._is_settled = self._is_exhausted = False
        if self.steps != self._steps_at_draw:
            is_in_step = self.steps - self._steps_at_draw <= _STEPS_A_BATCH
            self.trains = is_in_step and torch.is_grad_enabled()
            self._steps_at_draw = self.steps
        tensors = [weakref.ref(tensor) for tensor in leaves(batch)] if self._marks else []
        self._draws.append(Draw(self._count, a_pass, step, tensors))

    def _note_thread(self) -> None:
        """A thread that goes on from one pass to the next may still have batches in its queue."""
        if on_main_thread():
            self._handover = None
        elif not (self._handover and self._handover.thread is threading.current_thread()):
            self._handover = Handover(lambda: self._count, lambda: autograd_work() + self.steps)
        self._thread = threading.get_ident()

    def note_end(self) -> bool:
        """A draw found no batch. Returns whether the loop has still to train on earlier ones."""
        self._end_burst()
        self._note_site()
        self._is_settled, self._is_exhausted = False, True
        self._check_queues()
        self._queued_at_end = sum(map(len, self._queues))
        leads = self._lead() > 0 if self._bursts else self._opening > 1
        return (
            leads
            or self._queued_at_end > 0
            or (self.trains and self._burst > 0)
            or not on_main_thread()
        )

    def forget(self, a_pass: LoaderPass) -> None:
        """Take back the draws of a pass that was only a look, if they are the latest."""
        while self._draws and self._draws[-1].of_pass is a_pass:
            self._draws.pop()
            self._count -= 1
            self._burst = max(self._burst - 1, 0)

    def last_used(self) -> Draw | None:
        """The latest batch that the loop is done with."""
        self._end_burst()
        draws = list(self._draws)
        used = self._used
        if draws and (self._queues or self._handover or not self._is_settled):
            used = max(used, draws[-1].number - self._ahead(draws) - self._waiting())
        used = min(used, self._handed_over())
        return next((draw for draw in reversed(draws) if draw.number <= used), None)

    def note_step(self, optimizer: object) -> None:
        if not self._draws:
            return
        if self.refusal:
            refusal, self.refusal = self.refusal, None
            raise UsageError(refusal)
        self.steps += 1
        self._steps_by[id(optimizer)] += 1
        if self.steps == 1:
            self.trains, self.loop_code = True, {code for code, _ in call_site()}
        if self._used < self._count:
            draws = list(self._draws)  # A copy, because another thread may be drawing.
            count = draws[-1].number
            self._end_burst()
            used = count - self._ahead(draws)
            self.leads += used < count
            # No draws keep time here, so each step is taken to use a batch at least.
            is_in_tail = self._is_exhausted and self._is_settled and self._queued() is None
            if is_in_tail or self.is_threaded():
                used = max(used, self._used_by.get(id(optimizer), 0) + 1)
            self._used = max(self._used, min(used, count, self._handed_over()))
        self._used_by[id(optimizer)] = self._used
        self._is_settled = True

    def is_unaccounted(self, used: Draw) -> bool:
        """Whether a thread may hold copies of batches that count as used, for all that is seen."""
        if not self._handover or self._handover.has_queue or used.number < self._count:
            return False
        # A thread that copies holds two batches only for a moment.
        keeps_originals = self.leads * 8 > self.steps
        steps = max(self._steps_by.values(), default=0)
        return self.trains and not keeps_originals and used.number > steps

    def may_train(self) -> bool:
        """Whether there has been autograd work, or a prefetcher holds all that was drawn."""
        return self._opening > 0 or self._is_filling_up()

    def may_be_ahead(self) -> bool:
        """Whether there may be a prefetcher."""
        return self._opening > 1 or self.is_threaded()

    def _is_filling_up(self) -> bool:
        """Whether a prefetcher draws on across the end of a pass."""
        burst = list(self._draws)[len(self._draws) - self._burst :]
        return self._is_exhausted and all(draw.tensors and draw.is_alive() for draw in burst)

    def _end_burst(self) -> None:
        work = autograd_work() + self.steps
        if work == self._work:
            return
        if self._is_opening:
            self._opening = self._burst + self._is_exhausted
            self._marks = self._opening > 1 or not on_main_thread()
            # A prefetcher has handed a batch on, and a generator of groups has kept them all.
            has_filled = self._opening > 1
            self._queues = [q for q in self._queues if has_filled and len(q) < self._burst][:1]
        elif self._burst and not self._is_exhausted:
            self._bursts[self._burst] += 1
        self._work, self._burst, self._is_opening = work, 0, False

    def _check_queues(self) -> None:
        """A prefetcher's queue takes each batch of the opening burst."""
        if self._queues and self._is_opening:
            self._queues = [each for each in self._queues if len(each) == self._burst]

    def _queued(self) -> int | None:
        """How many batches the prefetcher's queue holds, if there is one that tells."""
        if not self._queues or self._is_opening or len(self._queues[0]) > self._opening:
            return None
        held = len(self._queues[0])
        # It may go through its last batches without taking them out.
        return None if self._is_exhausted and 0 < held == self._queued_at_end else held

    def _note_site(self) -> None:
        if self._is_opening and len(self._sites) < _SITES_KEPT:
            self._sites.append(call_site())
            if len(self._sites) == _SITES_KEPT:
                self._marks = len(set(self._sites)) > 1 or not on_main_thread()

    def is_threaded(self) -> bool:
        return self._thread != threading.get_ident()

    def _handed_over(self) -> int:
        """The latest draw that can have reached the loop."""
        return self._handover.latest(worked_on=self.trains) if self._handover else self._count

    def _ahead(self, draws: list[Draw]) -> int:
        """How many batches were drawn after the one that the loop is at."""
        if (queued := self._queued()) is not None:
            return queued
        ahead = len(draws) if self.is_threaded() else self._lead() - self._is_exhausted
        if not self._bursts:  # Too early to tell by them, but a wrapped model may know.
            ahead = max(ahead, shares.unused_steps(draws[-1].of_pass))
        if ahead <= 0 or (self._opening > 1 and not self.is_threaded() and self._filled()):
            return max(ahead, 0)  # It may hold copies.
        return max(self._alive(draws[-ahead - 1 :]) - 1, 0)

    def _waiting(self) -> int:
        """The batches that the loop has at hand, if it is at the top of its body."""
        trains = self.trains or (
            self.may_begin_training and not self.steps and torch.is_grad_enabled()
        )
        if not trains or self.is_threaded() or (self._is_exhausted and self._lead() <= 0):
            return 0
        if not self.steps:
            return int(self._burst == self._lead() + 1)
        return min(self._burst, self._usual_burst() or 1)

    def _lead(self) -> int:
        """How many batches a prefetcher holds."""
        if self._bursts:
            usual = self._usual_burst()
            return max(self._opening - usual, 0) if usual else 0
        return self._filled()

    def _filled(self) -> int:
        """How many batches a prefetcher drew at another place of its code than the one after."""
        running = {code for code, _ in call_site()}
        own = [[call for call in site if call[0] not in running] for site in self._sites]
        return own.index(own[-1]) if own else 0

    def _usual_burst(self) -> int:
        """The length that most bursts have, or 0."""
        total = self._bursts.total()
        usual = (length for length, n in self._bursts.items() if 2 * n + (length == 1) > total)
        return next(usual, 0)

    @staticmethod
    def _alive(draws: list[Draw]) -> int:
        """How many of the latest batches the script still holds."""
        return sum(1 for _ in itertools.takewhile(Draw.is_alive, reversed(draws)))


_all: "weakref.WeakSet[Progress]" = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    @untraced
    def after_step(optimizer: object, args: Any, kwargs: Any) -> None:
        for progress in list(_all):
            progress.note_step(optimizer)

    register_optimizer_step_post_hook(after_step)
