"""Run a function on several ranks, from a script or a notebook."""

import atexit
import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from msgspec.structs import replace

from torchcrew.client.hub import OwnHub, new_name
from torchcrew.client.options import plan
from torchcrew.client.packing import PackedCall, title
from torchcrew.client.run import Run
from torchcrew.cluster.device_choice import read_request
from torchcrew.cluster.launchers import launched
from torchcrew.cluster.layout import Layout
from torchcrew.errors import RunFailed, UsageError
from torchcrew.protocol import calls
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.spec import HubConfig, RunSpec

if TYPE_CHECKING:
    from torchcrew.client.jobs.job import Job

P = ParamSpec("P")
R = TypeVar("R")


class _KeepsResult(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


class _ListsResults(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Callable[P, list[R]]: ...


@overload
def parallelize(world_size: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def parallelize(
    world_size: int | None = None,
    *,
    backend: str | None = None,
    job: "Job | None" = None,
    all_results: Literal[False] = False,
) -> _KeepsResult: ...
@overload
def parallelize(
    world_size: int | None = None,
    *,
    backend: str | None = None,
    job: "Job | None" = None,
    all_results: Literal[True],
) -> _ListsResults: ...
def parallelize(
    world_size: Any = None,
    *,
    backend: str | None = None,
    job: "Job | None" = None,
    all_results: bool = False,
) -> Any:
    """Make each call of a function run it on every rank, after `setup()`. Brackets are optional.

    The call returns rank 0's value, and raises RunFailed with the report if a rank fails. The
    first call imports torch for the ranks; later ones start at once. In a script, keep the call
    under `if __name__ == "__main__":`. In a process that is a rank already, it is a plain call.

    Args:
        world_size: by default one rank for each accelerator. A single rank runs in this process.
        backend: as in `setup`.
        job: run on this served job's hosts, by default with its number of ranks.
        all_results: return a list with each rank's value.
    """
    if callable(world_size):
        return parallelize(backend=backend, job=job, all_results=all_results)(world_size)  # type: ignore[call-overload]
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise UsageError(f"world_size={world_size!r} must be a whole number, at least 1")
    read_request({}, backend=backend)
    if job is not None:
        _check_job(job)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"{title(function)} must return its result, not yield or await it")

        @functools.wraps(function)
        def on_ranks(*args: Any, **kwargs: Any) -> Any:
            calls.refuse_while_importing(title(function))
            if launched(os.environ):
                return _call_here(function, args, kwargs, backend, all_results)
            size = world_size or (None if job else _accelerators() or 1)
            if size == 1 and not job:
                return _call_here(function, args, kwargs, backend, all_results)
            _check_arguments(function, args, kwargs)
            call = PackedCall(function, args, kwargs, calls.Preamble(backend, all_results))
            values = _call_on_job(call, size, job) if job else _call_on_own_hub(call, size)
            return values if all_results else values[0]

        return on_ranks

    return decorate


def _check_job(job: object) -> None:
    from torchcrew.client.jobs.job import Job

    if not isinstance(job, Job):
        raise UsageError(f"job={job!r} must be a Job, as serve() and job_load() return")


def _check_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise what a plain call would, before any rank has been started for it."""
    try:
        with suppress(ValueError):  # A built-in may have no signature.
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{title(function)}() {error}") from None


def _accelerators() -> int:
    if os.environ.get("TORCHCREW_DEVICE", "").lower() == "cpu":
        return 0
    torch = importlib.import_module("torch")  # Only here does a client need it, as its caller does.
    return int(torch.cuda.device_count() or torch.xpu.device_count())


def _call_here(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: str | None,
    all_results: bool,
) -> Any:
    """The group stays, for whatever this rank does next, and ends at exit."""
    runtime = importlib.import_module("torchcrew")
    runtime.setup(backend=backend)
    value = function(*args, **kwargs)
    return [each[0] for each in runtime.all_gather([value])] if all_results else value


def _run(channel: HubChannel, call: PackedCall, spec: RunSpec) -> list[Any]:
    paths = tuple(os.path.join(spec.cwd, entry) if entry else spec.cwd for entry in sys.path)
    run = Run(channel, replace(spec, import_path=paths), payload=call.payload)
    ranks = run.result().world_size
    silent = [rank for rank in range(ranks if call.all_results else 1) if rank not in run.results]
    if silent:
        raise RunFailed(f"Rank {silent[0]} exited before the function returned.", silent[0])
    try:
        results = (run.results[rank] for rank in sorted(run.results))
        return [calls.ResultUnpickler(result, call.sent).load() for result in results]
    except Exception as error:  # A result's own classes may raise anything.
        raise UsageError(
            f"the function's result cannot be rebuilt in the caller: {error}. "
            "Return plain data, such as a state dict"
        ) from error


def _call_on_job(call: PackedCall, size: int | None, job: "Job") -> list[Any]:
    from torchcrew.client.jobs.job import connection, plan_call

    spec = plan_call(job, call.command, size)
    with connection(job, sync=True) as channel:
        return _run(channel, call, spec)


def _call_on_own_hub(call: PackedCall, size: int | None) -> list[Any]:
    spec = plan.base_spec(call.command, plan.working_directory(), os.environ)
    with _warm.channel() as channel:
        return _run(channel, call, replace(spec, layout=Layout(total=size)))


class _WarmHub:
    """Kept between calls for its template. It ends when this process does, however that ends."""

    def __init__(self) -> None:
        self._hub: OwnHub | None = None
        self._lock = threading.Lock()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._forget)

    @contextmanager
    def channel(self) -> Iterator[HubChannel]:
        with self._lock:
            if self._hub and self._hub.process.poll() is not None:
                self._close()
            self._hub = self._hub or OwnHub(HubConfig(name=new_name()))
            try:
                yield self._hub.channel
            except BaseException:
                if self._hub.is_busy():
                    self._close()
                raise

    def _close(self) -> None:
        hub, self._hub = self._hub, None
        if hub:
            hub.close()

    def _forget(self) -> None:
        if self._hub:
            self._hub.channel.close()
        self._hub, self._lock = None, threading.Lock()


_warm = _WarmHub()
