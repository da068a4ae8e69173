"""Trackers, each fed from a thread of its own so that none can end or stall training."""

import atexit
import importlib
import importlib.util
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from torchcrew.errors import UsageError
from torchcrew.metrics import formats
from torchcrew.metrics.provenance import flatten
from torchcrew.redaction import redact, redact_command
from torchcrew.runtime import activity
from torchcrew.system import exit_status
from torchcrew.text import say, visible

BACKLOG = 20_000  # Steps that may wait for one tracker. Without a limit, memory would grow.
CLOSE_SECONDS = 30.0  # Seconds that the end of a run waits for the trackers.

_Batch = list[tuple[dict[str, float], int]]


class Tracker(Protocol):
    """An object that takes each step's means. If it has a `close()`, that is called last."""

    def log(self, metrics: dict[str, float], step: int, /) -> object: ...


@dataclass
class TrackerContext:
    """What a tracker is told about the run when it starts."""

    run_id: str  # The same after a resumption.
    directory: Path | None
    config: dict[str, Any]
    resumed_at: int | None  # What the crashed attempt logged from this step on is void.
    outcome: Literal["FINISHED", "FAILED", "KILLED"] = "FINISHED"  # Set before `close`.

    @property
    def name(self) -> str | None:
        return self.directory.name if self.directory else None


# Each is built on the training thread, which must not wait for it, and started on its own.
class _WeightsAndBiases:
    """The tracker for Weights & Biases. It logs to the user's own run, if one is active."""

    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        self._run = self._users_run = sys.modules["wandb"].run

    def start(self) -> None:
        context = self._context
        if self._run is None:
            self._run = sys.modules["wandb"].init(
                id=os.environ.get("WANDB_RUN_ID", context.run_id),
                name=os.environ.get("WANDB_NAME", context.name),
                dir=os.environ.get("WANDB_DIR", context.directory),
                resume="allow" if context.resumed_at is not None else None,
                # Its description of the machine has the command line as it is.
                settings={"x_disable_meta": True} if redact_command(sys.argv) != sys.argv else None,
            )
            # wandb's own step may only rise, and it drops whatever is logged at an earlier one.
            self._run.define_metric("*", step_metric="global_step")
        self._run.config.update(context.config, allow_val_change=True)

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._run.log({"global_step": step, **metrics})

    def close(self) -> None:
        if self._users_run is None:
            self._run.finish(exit_code=int(self._context.outcome != "FINISHED"))


class _TensorBoard:
    """The tracker for TensorBoard."""

    def __init__(self, context: TrackerContext) -> None:
        self._context = context

    def start(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        context = self._context
        folder = context.directory / formats.TENSORBOARD if context.directory else None
        self._writer = SummaryWriter(folder, purge_step=context.resumed_at, flush_secs=5)
        if context.config:
            lines = (visible(f"    {key}: {value}") for key, value in flatten(context.config))
            self._writer.add_text("config", "\n".join(lines), context.resumed_at or 0)

    def log(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _MLflow:
    """The tracker for MLflow. It logs to the user's own run, if one is active."""

    _TAG = "torchcrew.run_id"

    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        self._mlflow = sys.modules["mlflow"]
        self._users_run = self._mlflow.active_run()  # Other threads cannot see it.
        self._named_run = os.environ.get("MLFLOW_RUN_ID")  # As `mlflow run` sets it.
        self._batch: list[Any] = []

    def start(self) -> None:
        self._client = self._mlflow.MlflowClient()
        self._run = self._users_run or self._earlier_run() or self._new_run()
        params = [
            self._mlflow.entities.Param(self._key(key), str(value)[:500])
            for key, value in flatten(self._context.config)
            if self._key(key) not in self._run.data.params  # MLflow refuses to change one.
        ]
        if not self._users_run:
            self._client.update_run(self._run.info.run_id, "RUNNING")
        self._client.log_batch(self._run.info.run_id, params=params)

    def log(self, metrics: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        for name, value in metrics.items():
            self._batch.append(self._mlflow.entities.Metric(self._key(name), value, now, step))

    def commit(self) -> None:
        """One request for a whole flush, and not one for each step."""
        batch, self._batch = self._batch, []
        self._client.log_batch(self._run.info.run_id, metrics=batch)

    def close(self) -> None:
        if not self._users_run:
            self._client.set_terminated(self._run.info.run_id, self._context.outcome)

    def _experiment(self) -> str:
        # What start_run would choose: set_experiment, then the environment, then the default.
        return str(self._mlflow.tracking.fluent._get_experiment_id() or "0")

    def _earlier_run(self) -> Any:
        if self._named_run:
            return self._client.get_run(self._named_run)
        wanted = f"tags.`{self._TAG}` = '{self._context.run_id}'"
        return next(iter(self._client.search_runs([self._experiment()], wanted)), None)

    def _new_run(self) -> Any:
        tags = {self._TAG: self._context.run_id}
        return self._client.create_run(self._experiment(), tags=tags, run_name=self._context.name)

    @staticmethod
    def _key(name: str) -> str:
        """MLflow takes few characters, and nothing that reads as a way out of a folder."""
        parts = re.sub(r"[^\w\-. /]", "_", name[:250]).split("/")
        return "/".join("_" if part == "" else re.sub(r"^\.+", "_", part) for part in parts)[:250]


# The name is also that of the package and of the extra. Then the module that does the work.
_BUILT_IN: dict[str, tuple[Callable[[TrackerContext], Any], str]] = {
    "wandb": (_WeightsAndBiases, "wandb"),
    "tensorboard": (_TensorBoard, "torch.utils.tensorboard"),
    "mlflow": (_MLflow, "mlflow"),
}


def check(trackers: Any, load: bool) -> list[str | Tracker]:
    """The trackers as a list. `load` imports them now, before there are threads and forks."""
    alone = isinstance(trackers, str) or hasattr(trackers, "log")
    chosen: list[str | Tracker] = []
    for tracker in [trackers] if alone or not isinstance(trackers, Iterable) else trackers:
        if isinstance(tracker, str) and tracker in _BUILT_IN:
            _require(tracker, load)
        elif not callable(getattr(tracker, "log", None)):
            raise UsageError(
                f"{tracker!r} is not a tracker: choose from {', '.join(map(repr, _BUILT_IN))}, "
                "or pass an object with a method log(metrics, step)"
            )
        if not (isinstance(tracker, str) and tracker in chosen):
            chosen.append(tracker)
    return chosen


def _require(name: str, load: bool) -> None:
    remedy = f'pip install "torchcrew[{name}]"'
    spec = importlib.util.find_spec(name)
    # wandb leaves a folder of its own name behind, which Python takes for an empty package.
    if spec is None or spec.origin is None:
        raise UsageError(f"the tracker {name!r} needs a package that is not installed: {remedy}")
    if load:
        try:
            importlib.import_module(_BUILT_IN[name][1])
        except ImportError as error:
            raise UsageError(f"the tracker {name!r} cannot load ({error}): {remedy}") from error


class _Feed:
    """One tracker, with the thread and the queue that feed it."""

    def __init__(
        self, tracker: str | Tracker, context: TrackerContext, started: Callable[[], object]
    ) -> None:
        self._started = started
        self._built_in = isinstance(tracker, str)
        self._name = tracker if isinstance(tracker, str) else type(tracker).__name__
        self._tracker: Any = tracker
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._sent = self._taken = 0  # Each is written by one thread alone.
        self._said: set[str] = set()
        self._thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        if self._built_in and not self._attempt(self._build, context):
            return
        self._thread.start()

    def send(self, rows: Sequence[formats.Row]) -> None:
        if not self._thread.is_alive():
            return
        if self._sent - self._taken >= BACKLOG:
            self._say_once("behind", "has fallen behind, and misses steps until it catches up")
            return
        self._sent += len(rows)
        self._batches.put([({n: s.mean for n, s in row.metrics.items()}, row.step) for row in rows])

    def end(self) -> None:
        self._batches.put(None)

    def wait(self, deadline: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            missing = self._sent - self._taken
            self._say_once(
                "stuck", f"did not finish in {CLOSE_SECONDS:g} s, with {missing} steps left"
            )

    def _build(self, context: TrackerContext) -> None:
        self._tracker = _BUILT_IN[self._name][0](context)

    def _work(self) -> None:
        if self._built_in and not self._attempt(self._tracker.start):
            return
        self._started()
        while (batch := self._batches.get()) is not None:
            for metrics, step in batch:
                self._attempt(self._tracker.log, metrics, step)
                self._taken += 1
            if self._built_in and hasattr(self._tracker, "commit"):
                self._attempt(self._tracker.commit)
        if hasattr(self._tracker, "close"):
            self._attempt(self._tracker.close)

    def _attempt(self, call: Callable[..., object], *arguments: object) -> bool:
        try:
            call(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the edge of someone else's code
            self._say_once("failed", f"failed, and training goes on: {redact(repr(error))}")
            return False
        return True

    def _say_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(f"the tracker {self._name} {message}")


class Feeds:
    """The trackers of one run, from its first flush until it is finalized or the process ends."""

    def __init__(self, trackers: Sequence[str | Tracker], context: TrackerContext) -> None:
        if not activity.launch:
            exit_status.watch()
        # Again after each start, to come before the exit functions that a tracker has added.
        self._feeds = [_Feed(tracker, context, self._close_at_exit) for tracker in trackers]
        self._context, self._pid, self._is_closed = context, os.getpid(), False
        self._uncaught = exit_status.uncaught_from_now()
        self._close_at_exit()

    def _close_at_exit(self) -> None:
        atexit.register(self.close)

    def send(self, rows: Sequence[formats.Row]) -> None:
        for feed in self._feeds:
            feed.send(rows)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() != self._pid or self._is_closed:
            return
        self._is_closed = True
        # The exception that a `finally` block is passing on, or that has ended the script.
        error = sys.exc_info()[1] or self._uncaught()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if activity.stop_signal or isinstance(error, KeyboardInterrupt):
            self._context.outcome = "KILLED"
        elif error or activity.exit_status or exit_status.requested():
            self._context.outcome = "FAILED"
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in self._feeds:
            feed.end()
        for feed in self._feeds:
            feed.wait(deadline)
