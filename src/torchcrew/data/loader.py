"""`shard`, and the loader that it returns."""

import dataclasses
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from torchcrew.data.agreement import check_datasets, fingerprint
from torchcrew.data.callers import Site, call_site, keep_while_drawing, site_in_script
from torchcrew.data.enumeration import continue_count
from torchcrew.data.gather import gather_step
from torchcrew.data.indexed import IndexedSource, samplers_of
from torchcrew.data.progress import Draw, LoaderPass, Progress
from torchcrew.data.randomness import SeededLoading, get_generator_states, set_generator_states
from torchcrew.data.steps import LoaderStep, on_main_thread
from torchcrew.data.streamed import StreamedSource
from torchcrew.errors import UsageError
from torchcrew.runtime import rank_streams, shares
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.devices import get_device
from torchcrew.runtime.identity import get_world_size, is_main
from torchcrew.runtime.nested import leaves, map_leaves
from torchcrew.runtime.seeds import get_random_state, set_random_state
from torchcrew.text import say

_STATE_VERSION = 2
_UNACCOUNTED = (
    "A thread has drawn more batches than the loop has taken steps, and the loader cannot see "
    "which of them the loop has got, so a resume would skip some. Hand them over through a "
    "queue.Queue, or use the DataLoader's num_workers. To go on from a checkpoint with the next "
    "pass, call the loader's end_pass() after restoring it"
)


@dataclass(frozen=True)
class _ResumePoint:
    """Where a loader goes on. A state of version 1 holds the first two fields."""

    epoch: int = 0  # The number of the pass.
    position: int = 0
    is_last: bool = False  # Whether the pass has no batch left, though the loop has not left it.
    extra_passes: int = 0  # Those beyond one for each number that `epochs` gave.
    layout: Any = None

    @classmethod
    def after(cls, a_pass: LoaderPass) -> "_ResumePoint":
        return cls(a_pass.number + 1, extra_passes=a_pass.number - a_pass.epoch)


def shard(loader: DataLoader[Any], *, seed: int | None = None) -> "ShardedLoader":
    """This rank's share of `loader`, with its settings kept and its batches on the device.

    Call it on every rank. Step k of W ranks with batch size B covers the samples of step k of
    one rank with batch size W x B, and each pass shuffles anew. `seed` fixes the order; by
    default rank 0 draws it from the loader's generator, or else from torch's.
    """
    _check_loader(loader)
    if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
        raise UsageError(f"shard needs a whole number as its seed, such as 0, not {seed!r}")
    if get_world_size() > 1 and not dist.is_initialized():
        raise UsageError("shard needs the other ranks: call torchcrew.setup() first")
    dataset = loader.dataset
    indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    size = len(dataset) if indexed else None  # type: ignore[arg-type]
    seed = _draw_seed(loader) if seed is None else int(seed)
    wants_checks = get_world_size() > 1 and os.environ.get("TORCHCREW_CHECKS") != "0"
    ranks = all_gather((seed, size, loader.batch_size, wants_checks))
    seeds, sizes, batch_sizes, checks = zip(*ranks, strict=True)
    if 0 in sizes:
        raise UsageError(
            f"The dataset ({type(dataset).__name__}) is empty on rank {sizes.index(0)}. "
            "Check its path and its filters"
        )
    for what, values in ("dataset's length", sizes), ("batch size", batch_sizes):
        if len(set(values)) > 1:
            raise UsageError(
                f"The {what} differs between the ranks: {list(values)}. Give shard the same "
                "loader, over the whole dataset, on every rank"
            )
    if size and all(checks):
        check_datasets(loader, size)
    return ShardedLoader(loader, seeds[0], checks=all(checks))


class ShardedLoader:
    """One rank's share of a DataLoader. Settings such as `dataset` read as on the original."""

    def __init__(self, loader: DataLoader[Any], seed: int, *, checks: bool = True) -> None:
        self._original = loader
        self._stream = loader.dataset if isinstance(loader.dataset, IterableDataset) else None
        self._loading = SeededLoading()
        self._source = (
            IndexedSource(loader, self._loading, checks=checks)
            if self._stream is None
            else StreamedSource(loader, checks=checks)
        )
        self._seed = seed
        self._epoch: int | None = None  # The number that `epochs` is at.
        self._shapes: list[list[int]] | None = None
        self._expects_training = False
        self._body_sites: set[Site] = set()  # Where a loop with a prefetcher has taken the state.
        self._go_to(_ResumePoint(), is_restored=False)

    def _go_to(self, start: _ResumePoint, *, is_restored: bool, trains: bool = False) -> None:
        self._start = self._next = start
        self._is_restored = is_restored  # Whether `_next` is a restored place.
        self._progress = Progress(trains, may_begin_training=self._expects_training)
        self._latest: LoaderPass | None = None
        self._ended: LoaderPass | None = None  # By `end_pass`.
        # What the latest pass began from: `_next`, `_is_restored`, and if that, the random state.
        self._before: tuple[_ResumePoint, bool, Any] = start, is_restored, None
        self._current: tuple[LoaderStep, Any] | None = None
        self._pending_scheduler: str | None = None
        self._after_body: list[weakref.WeakMethod[Any]] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __len__(self) -> int:
        """The steps of a whole pass, the same on every rank."""
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        passes: list[LoaderPass] = []
        batches = self._batches(passes, lambda: reference())
        reference = weakref.ref(batches)
        # A prefetcher exhausts the iterator before the last step, and lets go of it afterwards.
        weakref.finalize(batches, _release, passes, self._progress).atexit = False
        return batches

    def _batches(self, passes: list[LoaderPass], itself: Callable[[], object]) -> Iterator[Any]:
        self._take_back_look(call_site())
        start = self._next
        yield from self._run(this := self._begin(passes), start)
        if not this.drawn and start.position and self._epoch is None:
            # The state was saved in the last step, and this loop does not come back to close it.
            self._progress.refusal = self._progress.refusal or self._why_not_past(this)
            before = self._before
            self._leave(this)
            start = self._next
            this = self._begin(passes)
            self._before = before
            yield from self._run(this, start)
        if not (this.drawn or start.position):
            raise UsageError(self._why_no_steps())
        if not this.is_left:
            keep_while_drawing(itself(), but=self._progress.loop_code)

    def _begin(self, passes: list[LoaderPass]) -> LoaderPass:
        start, is_restored = self._next, self._is_restored
        if self._latest and (self._latest.is_released or self._latest.is_exhausted):
            self._leave(self._latest)
        epoch = start.epoch - start.extra_passes if self._epoch is None else self._epoch
        steps, generators = self._progress.steps, get_generator_states(self._stream)
        self._latest = this = LoaderPass(start.epoch, epoch, call_site(), steps, generators)
        passes.append(this)
        self._before = start, is_restored, get_random_state() if is_restored else None
        self._next, self._is_restored = _ResumePoint.after(this), False
        rank_streams.begin_pass(this, restored=is_restored, position=start.position)
        return this

    def _run(self, this: LoaderPass, start: _ResumePoint) -> Iterator[Any]:
        device, progress = get_device(), self._progress
        moves, is_finalizing = device.type != "cpu", sys.is_finalizing
        steps = self._source.steps(self._seed, start.epoch, start.position, start.layout)
        try:
            for step, batch in () if start.is_last else steps:
                if moves:
                    batch = move(batch, device, non_blocking=self._original.pin_memory)
                self._current, this.layout = (step, batch), self._source.layout
                if self._shapes is None:
                    self._shapes = [list(t.shape) for t in leaves(batch) if not t.is_nested]
                if start.position and not this.drawn:
                    continue_count(self, lambda: self._steps_before(start.position))
                progress.note_draw(this, step, batch)
                shares.enter_step(this, step.share, batch)
                rank_streams.continue_pass()
                if self._after_body and on_main_thread():
                    self._after_body = []
                yield batch
                if self._after_body and on_main_thread():
                    self._end_body()
                if this is self._ended:
                    return
                if self._latest is not this and self._is_look(held=False):
                    self._rewind()
                    self._latest = this
        except Exception:
            self._end_streams(this)  # A traceback keeps the iterator alive.
            raise
        finally:
            if not is_finalizing():  # By then, this module's variables may be gone.
                shares.end_pass(this)
        self._current, this.is_exhausted = None, True
        if not (this.drawn and progress.note_end()):
            self._leave(this)

    def _steps_before(self, position: int) -> int:
        """So many that the pass ends with step `len(self)`, also at another batch size."""
        if isinstance(self._source, IndexedSource):
            with suppress(TypeError):  # Its sampler has no length.
                return len(self) - self._source.steps_from(position)
        return -(-position // self._source.stride())

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the passes that are still to run, of `count` in all.

        After a restore it starts with the pass that was saved, even if no batch of it is left,
        so that the work which closes an epoch is never skipped.
        """
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise UsageError(f"epochs needs a whole number of passes, such as 10, not {count!r}")
        return self._epochs(operator.index(count))

    def _epochs(self, count: int) -> Iterator[int]:
        if self._is_look(held=True):
            self._rewind()
        try:
            for epoch in range(self._next.epoch - self._next.extra_passes, count):
                self._epoch, first = epoch, self._next.epoch
                yield epoch
                if self._is_look(held=True) and self._next.epoch > first + 1:
                    self._rewind()
                elif self._next.epoch > first:
                    self.end_pass()
                self._end_body()
        finally:
            self._epoch = None

    def _end_body(self) -> None:
        references, self._after_body = self._after_body, []
        for reference in references:
            if callback := reference():
                callback(self)

    def end_pass(self) -> None:
        """End a pass that was left early, so that a resume starts the next one.

        After a restore, this drops the rest of the pass that was saved.
        """
        if self._is_restored:
            self._progress.refusal = None
        if self._is_restored and self._next.position:
            start = self._next
            self._start = self._next = _ResumePoint(
                start.epoch + 1, extra_passes=start.extra_passes
            )
        elif self._latest:
            self._ended = self._latest
            self._leave(self._latest)

    def _leave(self, a_pass: LoaderPass) -> None:
        a_pass.is_left = True
        self._end_streams(a_pass)
        if a_pass.number == self._start.epoch and not (a_pass.drawn and a_pass.is_exhausted):
            self._start = _ResumePoint.after(a_pass)

    def _end_streams(self, a_pass: LoaderPass) -> None:
        rank_streams.end_pass(a_pass, trained=self._progress.steps > a_pass.steps_before)

    def _is_look(self, *, held: bool) -> bool:
        """Whether the latest pass only showed a batch. `held` allows its iterator to live on."""
        latest, (_, was_restored, _) = self._latest, self._before
        if not latest or not latest.drawn or latest is self._ended:
            return False
        if self._progress.steps > latest.steps_before:
            return False
        if was_restored and self._progress.trains:
            return not (latest.is_exhausted and self._progress.may_train())
        return latest.drawn == 1 and not latest.is_left and (held or latest.is_released)

    def _take_back_look(self, site: Site) -> None:
        """A look uses up neither a restored pass nor one of `epochs`, unless the script loops."""
        was_restored = self._before[1]
        matters = was_restored or self._epoch is not None
        if (
            matters
            and self._latest
            and self._latest.site != site
            and self._is_look(held=was_restored)
        ):
            self._rewind()

    def _rewind(self) -> None:
        assert self._latest is not None
        self._progress.forget(self._latest)
        self._progress.refusal = None
        self._end_streams(self._latest)
        set_generator_states(self._stream, self._latest.generators)
        self._latest = None
        self._next, self._is_restored, random_state = self._before
        if self._is_restored:
            self._start = self._next
            set_random_state(random_state)

    def gather(self, values: Any) -> Any:
        """The current step's per-sample values from all ranks, in order and without padding.

        `values` is a tensor, array or list with one entry for each sample of this rank's batch,
        or a tuple or dict of those. Every rank must call this, and every rank gets the result.
        """
        if self._current is None:
            raise UsageError(
                "gather joins the values of the current step, and there is none. "
                "Call it inside the loop over this loader"
            )
        return gather_step(values, *self._current, self._original)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop has used. It is the same on every rank."""
        used = self._progress.last_used()
        reached = self._reached(used)
        passes = [self._latest, used and used.of_pass]
        begun = [each.generators for each in passes if each and each.number == reached.epoch]
        is_unaccounted = bool(used and self._progress.is_unaccounted(used))
        if is_unaccounted:  # Not now, since a save writes first.
            self._progress.refusal = _UNACCOUNTED
        return {
            **({"unaccounted": True} if is_unaccounted else {}),
            "version": _STATE_VERSION,
            "seed": self._seed,
            **vars(reached),
            "trains": self._progress.trains,
            "draws": self._loading.draws,
            "generators": begun[0] if begun else get_generator_states(self._stream),
        }

    def merge_state_dicts(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """The state for a new world size. It leaves out generators that are seeded by rank."""
        state = dict(min(states, key=operator.itemgetter("epoch", "position")))
        if state["version"] == 1:
            return state
        state["draws"] = True  # A lone rank does not find out.
        if len({fingerprint(each.get("generators")) for each in states}) > 1:
            state["generators"] = {}
        return state

    def _reached(self, used: Draw | None) -> _ResumePoint:
        if used is None:
            return self._start
        this, step = used.of_pass, used.step
        if self._latest and self._latest.is_left and not self._latest.is_exhausted:
            return self._next
        is_last = step.last or (this.is_exhausted and used.number == this.last_draw)
        if not self._is_in_step(this, is_last) and (is_last or not this.is_exhausted):
            return _ResumePoint.after(this)
        is_last &= self._stream is None  # A stream is read again, which moves its generators on.
        layout = this.layout and list(this.layout)
        return _ResumePoint(this.number, step.position, is_last, this.number - this.epoch, layout)

    def _is_in_step(self, this: LoaderPass, is_last: bool) -> bool:
        """A prefetcher may leave a pass before its last step, which the calling line then tells."""
        if not self._progress.may_be_ahead() or this is self._ended:
            return not this.is_left
        site = site_in_script()
        if not is_last and (this.is_exhausted or not this.is_left):
            self._body_sites.add(site)
        return not this.is_left or (this.is_exhausted and site in self._body_sites)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass continue from `state`, which may come from another world size."""
        fields = [field.name for field in dataclasses.fields(_ResumePoint)]
        by_version = {1: fields[:2], _STATE_VERSION: [*fields, "trains", "draws", "generators"]}
        keys = by_version.get(state.get("version", 0)) if isinstance(state, dict) else None
        if not keys or state.keys() - {"unaccounted"} != {"version", "seed", *keys}:
            raise UsageError(
                f"{state!r:.200} is not the state of a sharded loader, up to version "
                f"{_STATE_VERSION}. Pass what state_dict() returned, and upgrade torchcrew if a "
                "newer one saved it"
            )
        self._seed, self._loading.draws = state["seed"], state.get("draws", True)
        set_generator_states(self._stream, state.get("generators", {}))
        start = _ResumePoint(**{name: state[name] for name in fields if name in state})
        self._go_to(start, is_restored=True, trains=state.get("trains", False))
        if state.get("unaccounted"):
            self._progress.refusal = _UNACCOUNTED
        if is_main():
            done = -(-start.position // self._source.stride())
            where = "after its last batch" if start.is_last else f"at batch {done + 1}"
            say(f"the loader resumes in pass {start.epoch - start.extra_passes + 1}, {where}")

    def _why_not_past(self, a_pass: LoaderPass) -> str | None:
        if not self._pending_scheduler:
            return None
        return (
            f"The checkpoint was saved in the last step of pass {a_pass.epoch + 1}, before the "
            f"{self._pending_scheduler} stepped for it, and this loop has gone on to the next pass "
            "without that step. Write the loop as `for epoch in loader.epochs(count):`, which "
            "comes back to close the pass"
        )

    def _why_no_steps(self) -> str:
        if getattr(self._original.batch_sampler, "drop_last", False):
            return (
                "With drop_last=True the loader has no step: the data does not fill one batch on "
                f"each of {shares.get_data_split()[1]} ranks. Lower the batch size, or drop nothing"
            )
        return (
            "The loader gave no batch in this pass. Its sampler or dataset is empty, or is an "
            "iterator that an earlier pass used up: give it one that can start again"
        )


def batch_shapes(loader: ShardedLoader) -> list[list[int]]:
    """Those of the tensors in the first batch that this rank drew."""
    return loader._shapes or []


def global_batch(loader: ShardedLoader) -> int:
    """How many samples all ranks draw for one step."""
    return loader._source.stride()


def note_schedulers(restored: Iterable[object]) -> None:
    """Tell the loaders among restored objects of a scheduler that steps once a pass."""
    objects = list(restored)
    for loader in (each for each in objects if isinstance(each, ShardedLoader)):
        closed_passes = loader._next.epoch - loader._next.extra_passes
        for scheduler in (each for each in objects if isinstance(each, LRScheduler)):
            # One that is given fractions of an epoch steps with each batch.
            if scheduler.last_epoch == closed_passes and not getattr(scheduler, "T_cur", 0) % 1:
                loader._pending_scheduler = type(scheduler).__name__


def call_after_body(loader: ShardedLoader, method: Callable[[ShardedLoader], None]) -> None:
    """Call it once, when the loop over the loader or its epochs comes back for more."""
    if (reference := weakref.WeakMethod(method)) not in loader._after_body:
        loader._after_body.append(reference)


def is_in_body(loader: ShardedLoader) -> bool:
    """Whether the script is inside a loop over the loader."""
    latest = loader._latest
    return bool(loader._current and latest and not (latest.is_released or latest.is_left))


def has_broken_off(loader: ShardedLoader) -> bool:
    """Whether the latest pass has been ended before its last batch."""
    ended = loader._ended
    return ended is not None and ended is loader._latest and not ended.is_exhausted


def will_end_body(loader: ShardedLoader) -> bool:
    """Whether the loop will come back for more itself, and not through another thread."""
    return is_in_body(loader) and not loader._progress.is_threaded()


def is_prefetched(loader: ShardedLoader) -> bool:
    """Whether later batches wait at the steps, so that the loop outlasts the loader's pass."""
    return loader._progress.leads > 1


def expect_training(loaders: Iterable[ShardedLoader]) -> None:
    """Tell them that there is an optimizer, before it has taken a step."""
    for loader in loaders:
        loader._expects_training = loader._progress.may_begin_training = True


def place_of(loader: ShardedLoader) -> object:
    return loader._reached(loader._progress.last_used())


def _release(passes: list[LoaderPass], progress: Progress) -> None:
    for each in passes:
        each.is_released = True
        each.is_left |= each.is_exhausted
        has_trained = progress.steps > each.steps_before or (progress.trains and each.drawn > 1)
        rank_streams.end_pass(each, trained=has_trained, may_resume=has_trained)


def move(batch: Any, device: torch.device, *, non_blocking: bool = False) -> Any:
    """`batch` with its tensors, and other objects that have a `to` method, on `device`."""

    def to_device(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=non_blocking)
        moved = value.to(device)
        return value if moved is None else moved

    return map_leaves(to_device, batch, lambda value: callable(getattr(value, "to", None)))


def _check_loader(loader: object) -> None:
    if isinstance(loader, ShardedLoader):
        raise UsageError("This loader is already sharded. Call shard once, on the DataLoader")
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"shard takes a torch DataLoader, not a {type(loader).__name__}, "
            "as in shard(DataLoader(dataset, batch_size=32))"
        )
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler):
            raise UsageError(
                f"This loader is already sharded by its {type(sampler).__name__}. "
                "Remove that sampler, and pass shuffle=True to the DataLoader to shuffle"
            )


def _draw_seed(loader: DataLoader[Any]) -> int:
    generators = [getattr(owner, "generator", None) for owner in [*samplers_of(loader), loader]]
    generator = next((g for g in generators if isinstance(g, torch.Generator)), None)
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
