"""Run a function on several ranks, from a script or a notebook."""

import atexit
import functools
import inspect
import io
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

import msgspec
from msgspec.structs import replace

from torchcrew.client.hub import OwnHub
from torchcrew.client.hub_start import new_name
from torchcrew.client.options import plan
from torchcrew.client.run import RunClient
from torchcrew.client.script.imports import call_imports
from torchcrew.client.script.source import importable_names, read_source
from torchcrew.client.write_back import apply_changes
from torchcrew.cluster.device_choice import read_request
from torchcrew.cluster.launchers import launched
from torchcrew.cluster.layout import Layout
from torchcrew.errors import RunFailed, UsageError
from torchcrew.protocol import generators
from torchcrew.protocol.calls import (
    CallerState,
    CallPickler,
    Preamble,
    ResultUnpickler,
    refuse_while_importing,
)
from torchcrew.protocol.channel import HubChannel
from torchcrew.protocol.spec import Command, HubConfig, RunSpec

if TYPE_CHECKING:
    from torchcrew.client.jobs.job import Job

P = ParamSpec("P")
R = TypeVar("R")
_Part = tuple[str, str | int, object, object]  # Its role, its name, its function and its value.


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
            raise UsageError(f"{_title(function)} must return its result, not yield or await it")

        @functools.wraps(function)
        def on_ranks(*args: Any, **kwargs: Any) -> Any:
            refuse_while_importing(_title(function))
            if launched(os.environ):
                return _call_here(function, args, kwargs, backend, all_results)
            size = world_size or (None if job else _accelerators() or 1)
            if size == 1 and not job:
                return _call_here(function, args, kwargs, backend, all_results)
            _check_arguments(function, args, kwargs)
            call = _PackedCall(function, args, kwargs, Preamble(backend, all_results))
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
        raise TypeError(f"{_title(function)}() {error}") from None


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


class _PackedCall:
    """A function and its arguments, pickled for the ranks, and the command that makes the call."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        preamble: Preamble,
    ) -> None:
        main = sys.modules["__main__"]
        path = getattr(main, "__file__", None) or ""
        # An editor's interactive window sets __file__ too, though only some cells have been run.
        is_script = (
            path.endswith(".py") and os.path.isfile(path) and "get_ipython" not in vars(main)
        )
        tree = read_source(Command("call", path), "/") if is_script else None
        names = importable_names(tree) if tree else set()
        body = io.BytesIO()
        pickler = CallPickler(body, names)
        try:
            pickler.dump((function, args, kwargs))
        except Exception as error:  # noqa: BLE001 - An object's own __reduce__ may raise anything.
            raise UsageError(_why_not(function, args, kwargs, pickler, error)) from None
        self.all_results = preamble.all_results
        self.sent = list(pickler.by_value)
        self.with_state = list(pickler.with_state)
        self.imports = call_imports(function, (*self.sent, *self.with_state))
        caller_state = CallerState(
            self.with_state, _script_states(pickler.by_name), *generators.for_ranks()
        )
        pickler.dump((self.sent, caller_state))
        # A script that only calls a library's function is not imported again, and needs no guard.
        imports_main = is_script and bool(pickler.by_name or function.__module__ == "__main__")
        spec = getattr(main, "__spec__", None)
        preamble.main_module = spec.name if imports_main and spec else None
        preamble.home = _home(function, self.sent)
        preamble.may_pause = pickler.may_pause
        preamble.main_globals = list(vars(main)) if imports_main else []
        preamble.sources = dict(_sources_without_files(self.sent))
        self.command = Command(
            "call", os.path.abspath(path) if imports_main else "", tuple(sys.argv)
        )
        self.payload = pickle.dumps(msgspec.msgpack.encode(preamble)) + body.getvalue()


def _script_states(code: list[Any]) -> dict[str, Any]:
    """The state of the script's global models and optimizers that this code may use."""
    main, todo, used = vars(sys.modules["__main__"]), list(code), set[str]()
    while todo:
        each = todo.pop()
        if isinstance(each, type) and each.__module__ == "__main__":
            todo += [member for member in vars(each).values() if not isinstance(member, type)]
        elif isinstance(each, FunctionType) and inspect.unwrap(each).__module__ == "__main__":
            names = set(_global_names(getattr(inspect.unwrap(each), "__code__", each.__code__)))
            todo += [main.get(name) for name in names - used]
            used |= names
    if not (torch := sys.modules.get("torch")):
        return {}
    kinds = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    return {k: main[k].state_dict() for k in sorted(used) if isinstance(main.get(k), kinds)}


def _home(function: object, sent: list[Any]) -> str:
    if not isinstance(function, FunctionType) or function in sent:
        return ""
    return "" if function.__module__ in (None, "__main__") else function.__module__


def _sources_without_files(sent: list[Any]) -> Iterator[tuple[str, list[str]]]:
    for name in {each.__code__.co_filename for each in sent if isinstance(each, FunctionType)}:
        if not os.path.exists(name) and (lines := linecache.getlines(name)):
            yield name, lines


def _why_not(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    failed: CallPickler,
    error: Exception,
) -> str:
    # The function that was met last is the closest to the cause.
    functions = [each for each in reversed(failed.by_value) if isinstance(each, FunctionType)]
    suspects = [part for each in functions for part in _variables(each)]
    for role, name, owner, value in (*suspects, *_arguments(function, args, kwargs)):
        try:
            CallPickler(io.BytesIO(), failed.main_names).dump(value)
        except Exception as own:  # noqa: BLE001
            return (
                f"the {role} {name!r} of {_title(owner)}(), a {type(value).__name__}, cannot be "
                f"sent to the ranks: {own}. Make it inside the function, or pass what it is made "
                "from"
            )
    return f"{_title(function)}() cannot be sent to the ranks: {error}"


def _title(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[_Part]:
    names: list[str] = []
    with suppress(ValueError):  # A built-in may have no signature.
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    for index, value in enumerate(args):
        yield "argument", names[index] if index < len(names) else index, function, value
    for name, value in kwargs.items():
        yield "argument", name, function, value


def _variables(function: FunctionType) -> Iterator[_Part]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been set yet.
            yield "enclosing variable", name, function, cell.cell_contents
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield "global", name, function, function.__globals__[name]


def _global_names(code: CodeType) -> Iterator[str]:
    import dis

    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _run(channel: HubChannel, call: _PackedCall, spec: RunSpec) -> list[Any]:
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


def _call_on_job(call: _PackedCall, size: int | None, job: "Job") -> list[Any]:
    from torchcrew.client.jobs.job import connection, plan_call

    spec = plan_call(job, call.command, size)
    with connection(job, sync=True) as channel:
        return _run(channel, call, spec)


def _call_on_own_hub(call: _PackedCall, size: int | None) -> list[Any]:
    spec = plan.base_spec(call.command, plan.working_directory(), os.environ)
    with _warm.channel() as channel:
        return _run(channel, call, replace(spec, layout=Layout(total=size)))


class _WarmHub:
    """The hub that is kept between calls, for its template. It ends when this process does."""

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
