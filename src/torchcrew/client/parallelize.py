"""Run a function on several ranks, from a script or a notebook."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from msgspec.structs import replace

from torchcrew.client.options import plan
from torchcrew.client.packed_call import PackedCall, title
from torchcrew.client.run import RunClient
from torchcrew.client.warm_hub import WarmHub
from torchcrew.client.write_back import apply_changes
from torchcrew.cluster.device_choice import read_request
from torchcrew.cluster.launchers import launched
from torchcrew.cluster.layout import Layout
from torchcrew.errors import RunFailed, UsageError
from torchcrew.protocol import generators
from torchcrew.protocol.calls import (
    Preamble,
    ResultUnpickler,
    refuse_while_importing,
)
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.spec import RunSpec

if TYPE_CHECKING:
    from torchcrew.client.jobs.job import Job

P = ParamSpec("P")
R = TypeVar("R")
_warm = WarmHub()


class _KeepsResult(Protocol):
    """A decorator whose function returns what it did before."""

    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


class _ListsResults(Protocol):
    """A decorator whose function returns a list, with a value for each rank."""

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

    The call returns rank 0's value, and raises RunFailed with the report if a rank fails. As in a
    plain call, it trains the caller's own models and goes on from the caller's random state. The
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
            refuse_while_importing(title(function))
            if launched(os.environ):
                return _call_here(function, args, kwargs, backend, all_results)
            size = world_size or (None if job else _accelerators() or 1)
            if size == 1 and not job:
                return _call_here(function, args, kwargs, backend, all_results)
            _check_arguments(function, args, kwargs)
            call = PackedCall(function, args, kwargs, Preamble(backend, all_results))
            saving = sys.modules.get("torchcrew.checkpoint.saving")
            with saving.released_directories() if saving else nullcontext():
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
    import torch  # The caller has asked for one rank for each accelerator, and torch counts them.

    return int(torch.cuda.device_count() or torch.xpu.device_count())


def _call_here(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: str | None,
    all_results: bool,
) -> Any:
    """Make the call with this process as a rank. Its group stays until it exits."""
    from torchcrew.runtime.collectives import all_gather
    from torchcrew.runtime.lifecycle import setup

    setup(backend=backend)
    # Unless that module has been imported, no model is wrapped.
    if not launched(os.environ) and (wrap := sys.modules.get("torchcrew.models.wrap")):
        wrap.forget_wrapped()
    value = function(*args, **kwargs)
    return [each[0] for each in all_gather([value])] if all_results else value


def _run(channel: HubChannel, call: PackedCall, spec: RunSpec) -> list[Any]:
    paths = tuple(os.path.join(spec.cwd, entry) if entry else spec.cwd for entry in sys.path)
    if spec.imports:
        targets = spec.imports.targets | call.imports.targets
        spec = replace(spec, imports=replace(spec.imports, targets=targets))
    run = RunClient(channel, replace(spec, import_path=paths), payload=call.payload)
    ranks = run.result().world_size
    silent = [rank for rank in range(ranks if call.all_results else 1) if rank not in run.results]
    if silent:
        raise RunFailed(f"Rank {silent[0]} exited before the function returned.", silent[0])
    try:
        own = call.sent + call.with_state
        results = [ResultUnpickler(run.results[rank], own).load() for rank in sorted(run.results)]
    except Exception as error:  # A result's own classes may raise anything.
        raise UsageError(
            f"the function's result cannot be rebuilt in the caller: {error}. "
            "Return plain data, such as a state dict"
        ) from error
    _, changes, states = results[0]
    apply_changes(changes)
    generators.write(states)
    return [value for value, _, _ in results]


def _call_on_job(call: PackedCall, size: int | None, job: "Job") -> list[Any]:
    from torchcrew.client.jobs.job import connection, plan_call

    spec = plan_call(job, call.command, size)
    with connection(job, sync=True) as channel:
        return _run(channel, call, spec)


def _call_on_own_hub(call: PackedCall, size: int | None) -> list[Any]:
    spec = plan.base_spec(call.command, plan.working_directory(), os.environ)
    with _warm.channel() as channel:
        return _run(channel, call, replace(spec, layout=Layout(total=size)))
