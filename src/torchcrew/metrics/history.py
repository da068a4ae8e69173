"""`History`, which logs on every rank and merges by name at each flush."""

import copy
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from torchcrew.errors import TorchcrewError, UsageError
from torchcrew.metrics import endings, formats, provenance
from torchcrew.metrics.formats import PAGE, AttemptInfo
from torchcrew.metrics.journal import Journal
from torchcrew.metrics.merge import RankMetrics, merge
from torchcrew.metrics.run import LoggedRun, load
from torchcrew.metrics.storage import Directory, Mark, Spool
from torchcrew.metrics.text import Means
from torchcrew.metrics.trackers import Feeds, Tracker, TrackerContext, check
from torchcrew.runtime import activity
from torchcrew.runtime.collectives import all_gather, broadcast
from torchcrew.runtime.devices import get_device, synchronize
from torchcrew.runtime.groups import cpu_group
from torchcrew.runtime.identity import get_rank, get_world_size, is_distributed, is_main
from torchcrew.runtime.shares import without_repeats
from torchcrew.text import rank_list, say

_UNWEIGHTED = 1.0  # Told from a weight of one sample by its identity.


@dataclass
class _FlushResult:
    """What rank 0 tells the others at the end of a flush."""

    run_id: str
    means: Means = field(default_factory=Means)
    last_step: int = 0
    at_last_step: Sequence[str] = ()
    mark: Mark = field(default_factory=Mark)
    data: bytes = b""  # The rows themselves, when there is no directory to read them from.
    attempt: float | None = None  # When it started, once it has written to its directory.


class History:
    """Metrics that are right across ranks, with their files, plots and trackers.

    Build it on every rank. Call `update` wherever there is something to log, `flush` now and
    then on all ranks together, and `finalize` at the end.

    `directory` is written by rank 0, from the first flush on. A run that is already there moves
    to `earlier/1`, `earlier/2` and so on inside it, unless this History was restored from a
    checkpoint of that run and so continues it. `trackers` holds "wandb", "tensorboard", "mlflow"
    or objects with a method `log(metrics, step)`. `config` is a mapping, a dataclass or an
    `argparse.Namespace`, and is stored without whatever looks like a secret.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        trackers: Iterable[str | Tracker] = (),
        config: object = None,
    ) -> None:
        self._store = Spool() if directory is None else Directory(directory)
        if isinstance(self._store, Directory) and is_main():
            self._store.check()
        self._trackers = check(trackers, load=is_main())
        self._config = provenance.clean_config(config)
        self._journal = Journal()
        self._run_id = uuid.uuid4().hex[:16]
        self._started = time.time()
        self._resumed_at: int | None = None
        self._attempt: AttemptInfo | None = None
        self._feeds: Feeds | None = None
        self._flagged: set[str] = set()
        self._weighted: set[str] = set()  # The names that have been logged with a weight.
        self._logged_by: tuple[int, int] | None = None  # The unflushed values' pid and world size.
        self._loaded: LoggedRun | None = None

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> "History":
        """Read a finished, live or crashed run, as it is now. The result cannot be added to."""
        history = cls()
        history._loaded = load(Path(directory).expanduser())
        return history

    def update(
        self, metrics: Mapping[str, Any], *, step: int | None = None, weight: Any = _UNWEIGHTED
    ) -> None:
        """Log numbers, NumPy scalars or one-element tensors. It waits for no rank and no device.

        `weight` is how many samples or tokens the values are the mean of. Without `step`, steps
        count from 0, and the next one begins when a name is logged again.
        """
        self._check_writable()
        self._journal.update(metrics, step, without_repeats(weight))
        self._logged_by = self._logged_by or (os.getpid(), get_world_size())
        if weight is not _UNWEIGHTED:
            self._weighted.update(metrics)

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Log the seconds that a block takes as the metric `name`, at the next update's step.

        It waits for the accelerator before and after the block, so that the time is that of the
        block's own work. A block that raises is not recorded.
        """
        self._check_writable()
        self._journal.admit([name])
        updates = self._journal.updates
        synchronize()
        start = perf_counter()
        yield
        synchronize()
        self._journal.add_duration(str(name), perf_counter() - start, updates)

    def flush(self) -> dict[str, float]:
        """Merge and store what all ranks have logged. Every rank must call it.

        Returns each metric's weighted mean since the last flush, the same on every rank, as a
        dict that prints as one line.
        """
        return self._flush(final=False)

    def finalize(self) -> Path | None:
        """Flush, write the CSV, plots and report, and print a summary. Every rank must call it.

        Returns the path of the report, or None without a directory.
        """
        self._flush(final=True)
        if isinstance(self._store, Directory):
            endings.settle(self._store.path)
        failure = None
        if is_main():
            try:
                self._finish()
            except OSError as error:
                failure = TorchcrewError(
                    f"the metrics are stored, but not their report: {error}; "
                    "draw it later with torchcrew report"
                )
        with activity.expected_wait():
            failure = broadcast(failure)
        if failure:
            raise failure
        return self._store.path / PAGE if isinstance(self._store, Directory) else None

    def __getitem__(self, name: str) -> dict[int, float]:
        """A metric's flushed means by step. Each call reads the run's file."""
        return self._read().means(name)

    def __iter__(self) -> Iterator[str]:
        """The names of the flushed metrics."""
        return iter(self._read().metrics)

    def state_dict(self) -> dict[str, Any]:
        """How far the run has got, and what this rank has not flushed. It waits for no rank."""
        self._check_writable()
        state = {
            "version": formats.VERSION,
            "run_id": self._run_id,
            "rank": get_rank(),
            "step": self._journal.step,
            "at_step": sorted(map(str, self._journal.at_step)),
            "unflushed": self._journal.state(),
            "weighted": sorted(map(str, self._weighted)),
            "directory": None,
            "mark": list(Mark()),
        }
        if isinstance(self._store, Directory):
            self._store.sync()
            state.update(directory=str(self._store.path), mark=list(self._store.mark))
        return state

    def torchcrew_updates(self) -> int:
        """For a Checkpointer: a number that grows with each update."""
        return self._journal.updates

    def torchcrew_state_later(self) -> Callable[[], dict[str, Any]]:
        """For `autosave`: what makes the present state dict, which waits for device and disk."""
        twin, journal = copy.copy(self), self._journal.copy_later()
        twin._weighted, twin._store = set(self._weighted), copy.copy(self._store)

        def make() -> dict[str, Any]:
            twin._journal = journal()
            return twin.state_dict()

        return make

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state. Whatever was logged after it leaves the history."""
        self._check_writable()
        if not isinstance(state, Mapping) or not {"version", "unflushed"} <= set(state):
            raise UsageError("this is not the state of a History: pass what state_dict() returned")
        formats.check_version(state["version"], "the saved History")
        self._close_trackers()
        self._run_id = state["run_id"]
        self._journal = journal = Journal()
        journal.catch_up(state["step"], state["at_step"])
        journal.updates = state["unflushed"]["updates"]
        self._weighted = _weighted_names(state)
        if state["rank"] == get_rank():  # A script may give every rank the state of rank 0.
            journal.restore(state["unflushed"])
        self._resumed_at = journal.first_step()
        if isinstance(self._store, Directory):
            self._store.rewind(Mark(*state["mark"]), state["directory"])
        else:
            self._store = Spool()

    def merge_state_dicts(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """This rank's state at another world size: it takes over some ranks' unflushed values."""
        states = list(states)
        formats.check_version(states[0]["version"], "the saved History")
        parts = [state["unflushed"] for state in states]
        weighted = set[str]().union(*map(_weighted_names, states))
        # Without a weight each rank counts as one, so an earlier step must count as a later will.
        common = set.intersection(*({entry[1] for entry in part["entries"]} for part in parts))
        scales = dict.fromkeys(common - weighted, get_world_size() / len(states))
        own = parts[get_rank() :: get_world_size()]
        timers: dict[str, list[Any]] = {}
        for name, seconds, calls in (timer for part in own for timer in part["timers"]):
            _, total, count = timers.get(name, (name, 0.0, 0))
            timers[name] = [name, total + seconds, count + calls]
        step = max(state["step"] for state in states)
        return {
            **states[0],
            "rank": get_rank(),
            "step": step,
            "at_step": [
                name for each in states if each["step"] == step for name in each["at_step"]
            ],
            "weighted": sorted(weighted),
            "unflushed": {
                "entries": [
                    [at, name, value, weight * scales.get(name, 1)]
                    for part in own
                    for at, name, value, weight in part["entries"]
                ],
                "times": [pair for part in reversed(parts) for pair in part["times"]],
                "timers": list(timers.values()),
                "waiting": [pair for part in own for pair in part["waiting"]],
                "updates": max(part["updates"] for part in parts),
            },
        }

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on where this one is. It starts its own trackers."""
        resumed_at = self._journal.step + 1 if self._feeds else self._resumed_at
        return {**vars(self), "_feeds": None, "_resumed_at": resumed_at}

    def _flush(self, final: bool) -> Means:
        self._check_writable()
        (pid, size), self._logged_by = self._logged_by or (0, 1), None
        if size > 1 and pid != os.getpid():
            self._journal.clear()
            raise UsageError(
                f"this History was copied from one of {size} ranks, without the values that the "
                "others had not flushed, so all of those are dropped: call flush() before "
                "returning it"
            )
        share, own_error = self._journal.share()
        errors, shares = all_gather(own_error), [share] * get_world_size()
        if is_distributed():
            dist.gather_object(share, shares if is_main() else None, dst=0, group=cpu_group())
        outcome = broadcast(
            self._record(shares, final) if is_main() else _FlushResult(self._run_id)
        )
        if isinstance(outcome, TorchcrewError):
            raise outcome  # The journal is kept, so a later flush loses nothing.
        self._follow(outcome)
        for rank, error in enumerate(errors):
            if error:
                raise UsageError(f"rank {rank}, {error}")
        return outcome.means

    def _record(self, shares: Sequence[RankMetrics], final: bool) -> _FlushResult | TorchcrewError:
        """Rank 0's part of a flush. An error is returned, for every rank to raise."""
        merged, means = merge(shares)
        outcome = _FlushResult(self._run_id, means)
        data = formats.encode(merged)
        if isinstance(self._store, Spool):
            outcome.data = data
        else:
            try:
                if merged or final:
                    self._store.append(data, self._run_id, self._describe(shares))
            except UsageError as error:
                return error
            except OSError as error:
                return TorchcrewError(f"cannot write the metrics to {self._store.path}: {error}")
            outcome.mark = self._store.mark
            outcome.attempt = self._attempt.started if self._attempt else None
        if merged:
            outcome.last_step, outcome.at_last_step = merged[-1].step, list(merged[-1].metrics)
            self._flag(merged)
            self._feed(merged)
        return outcome

    def _follow(self, outcome: _FlushResult) -> None:
        self._run_id = outcome.run_id
        self._journal.clear()
        self._journal.catch_up(outcome.last_step, outcome.at_last_step)
        if isinstance(self._store, Spool):
            self._store.append(outcome.data)
        else:
            self._store.mark = outcome.mark
            if outcome.attempt is not None:
                endings.watch(self._store.path, get_rank(), outcome.attempt)

    def _describe(self, shares: Sequence[RankMetrics]) -> AttemptInfo:
        if self._attempt is None:
            device = get_device()
            backend = getattr(torch, device.type)
            model = backend.get_device_name(device) if hasattr(backend, "get_device_name") else ""
            environment = provenance.environment(
                device=f"{device.type} {model}".strip(), torch=str(torch.__version__)
            )
            hosts = [share.host for share in shares]
            self._attempt = AttemptInfo(
                self._started, os.getpid(), hosts, self._config, environment
            )
        return self._attempt

    def _flag(self, merged: Sequence[formats.Row]) -> None:
        for row in merged:
            for name, stat in row.metrics.items():
                if stat.nonfinite_ranks and name not in self._flagged:
                    self._flagged.add(name)
                    where = rank_list(stat.nonfinite_ranks)
                    say(f"the metric {name!r} is {stat.mean} at step {row.step}, on {where}")

    def _feed(self, merged: Sequence[formats.Row]) -> None:
        if self._trackers and self._feeds is None:
            directory = self._store.path if isinstance(self._store, Directory) else None
            context = TrackerContext(self._run_id, directory, self._config, self._resumed_at)
            self._feeds = Feeds(self._trackers, context)
        if self._feeds:
            self._feeds.send(merged)

    def _close_trackers(self) -> None:
        if self._feeds:
            self._feeds.close()
            self._feeds, self._resumed_at = None, self._journal.step + 1

    def _finish(self) -> None:
        from torchcrew.metrics.report import export, terminal

        self._close_trackers()
        if isinstance(self._store, Spool):
            terminal.show([self._store.read()])
            return
        self._store.finish(whole=not activity.stop_signal)
        run = load(self._store.path)
        export.write_all(run, self._store.path)
        terminal.show([run], report=self._store.path / PAGE)

    def _read(self) -> LoggedRun:
        return self._loaded or self._store.read()

    def _check_writable(self) -> None:
        if self._loaded:
            raise UsageError(
                "a History from History.load is for reading: to continue a run, build "
                "History(directory) and restore it with a Checkpointer"
            )


def _weighted_names(state: Mapping[str, Any]) -> set[str]:
    entries = state["unflushed"]["entries"]
    given = (name for _, name, _, weight in entries if weight not in (0, 1))
    return set(state.get("weighted", given))  # A state from release 0.1.0 does not list them.
