"""Every private part of torch that a rank relies on. Each use degrades if torch has changed.

Nothing here imports torch: a rank that was not forked does so when its script does.
"""

import functools
import inspect
import os
import pickle
import re
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torchcrew.diagnosis.observations import Call
from torchcrew.diagnosis.sources import is_installed
from torchcrew.runtime import activity
from torchcrew.torch_private.groups import keep

if TYPE_CHECKING:
    from torchcrew.rank.monitor import Probe

C10D = "torch.distributed.distributed_c10d"
_CHANGED = (AttributeError, KeyError, TypeError, ValueError, RuntimeError)
_RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace", "_dump_xccl_trace")
_SAME_TENSORS = re.compile(r"all_?reduce$|broadcast|reduce$|_?all_?gather|_?reduce_scatter")
_CALLS_PER_GROUP = 4
_FOR_THE_DEBUGGER = timedelta(days=20)
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_BREAKPOINT = re.compile(rb"^[^#\n]*\bbreakpoint\(", re.MULTILINE)


def _c10d() -> Any:
    """The module, once a group is running."""
    module: Any = sys.modules.get(C10D)
    with suppress(*_CHANGED):
        if module.is_initialized():
            return module
    return None


def _traces(*, entries: bool) -> Iterator[dict[str, Any]]:
    if _c10d():
        for name in _RECORDERS:
            with suppress(*_CHANGED):
                dump = getattr(sys.modules["torch._C._distributed_c10d"], name)
                yield pickle.loads(dump(entries, False, False))


def progress_marks() -> list[Hashable]:
    """A value for each group that changes whenever it starts or completes a call."""
    return [
        (index, group, *status.values())
        for index, trace in enumerate(_traces(entries=False))
        for group, status in trace.get("pg_status", {}).items()
    ]


def recorded_calls() -> list[Call]:
    """From the flight recorder: each group's oldest pending calls, and its latest ones."""
    groups: dict[Hashable, list[dict[str, Any]]] = {}
    calls = []
    with suppress(*_CHANGED):
        members = _members_by_name()
        for trace in _traces(entries=True):
            for entry in trace.get("entries", ()):
                backend = entry["profiling_name"].partition(":")[0]
                key = (entry["process_group"][0], backend, entry["is_p2p"])
                earlier = groups.setdefault(key, [])
                if earlier and earlier[-1]["pg_id"] != entry["pg_id"]:
                    earlier.clear()  # A group that has ended had the same name.
                if entry["profiling_name"].endswith("coalesced"):
                    # NCCL records each part of a batch too, and never marks those as finished.
                    number = "p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"
                    while earlier and earlier[-1][number] == entry[number]:
                        earlier.pop()
                earlier.append(entry)
        for entries in groups.values():
            name = entries[0]["process_group"][0]
            pending = [entry for entry in entries if _is_pending(entry)][:_CALLS_PER_GROUP]
            latest = [entry for entry in entries[-_CALLS_PER_GROUP:] if entry not in pending]
            if name in members:
                calls += [_to_call(entry, members[name]) for entry in pending + latest]
    return calls


def _is_pending(entry: Mapping[str, Any]) -> bool:
    # Gloo leaves `state` at "scheduled" for ever, and NCCL retires an entry some time after it.
    return not entry["retired"] and entry["state"] != "completed"


def _to_call(entry: Mapping[str, Any], members: Sequence[int]) -> Call:
    backend, _, operation = entry["profiling_name"].partition(":")
    waited = time.time() - entry["time_created_ns"] / 1e9 if _is_pending(entry) else None
    if entry["is_p2p"]:
        found = re.search(r"(->|<-)(\d+)", operation)
        if not found or int(found[2]) >= len(members):
            name = operation.replace("coalesced", "batch_isend_irecv")
            return Call("unknown", name, waited=waited)
        peer = members[int(found[2])]
        name = f"{'send to' if found[1] == '->' else 'recv from'} rank {peer}"
        return Call("peer", name, members=(peer,), waited=waited)
    tensors = ""
    if _SAME_TENSORS.match(operation):
        pairs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
        tensors = ", ".join(f"{dtype.lower()}{sizes}" for dtype, sizes in pairs)[:100]
    return Call(
        group=f"{backend}:{entry['process_group'][0]}",
        operation="barrier" if operation.endswith("barrier") else operation,
        number=entry["collective_seq_id"],
        members=unless_world(members),
        tensors="" if operation.endswith("barrier") else tensors,
        waited=waited,
    )


def _members_by_name() -> dict[str, list[int]]:
    world = _c10d()._world
    return {name: list(world.pg_group_ranks[pg]) for pg, name in list(world.pg_names.items())}


def unless_world(ranks: Sequence[int]) -> tuple[int, ...]:
    return () if str(len(ranks)) == os.environ.get("WORLD_SIZE") else tuple(ranks)


def members_of(group: Any) -> tuple[int, ...]:
    """Of a process group, a list of ranks, or None for the world."""
    with suppress(*_CHANGED):
        is_list = isinstance(group, list | tuple | range)
        return unless_world(group if is_list else list(_c10d()._world.pg_group_ranks[group]))
    return ()


def peer_of(arguments: Mapping[str, Any], name: str) -> int | None:
    """The global rank that a send or recv names, in either of its two ways."""
    with suppress(*_CHANGED, IndexError):
        if arguments[name] is not None:
            return int(arguments[name])
        members = members_of(arguments["group"])
        index = int(arguments[f"group_{name}"])
        return members[index] if members else index
    return None


def beneath_rank_prefix(hook: Any) -> Any:
    """init_process_group wraps sys.excepthook, to put the rank before each line."""
    with suppress(*_CHANGED):
        while hook.__name__ == "_distributed_excepthook":
            hook = inspect.getclosurevars(hook).nonlocals["old_hook"]
    return hook


def keep_operators_at_exit() -> None:
    """torch would unregister each of its own at exit, which is a third of a warm run."""
    with suppress(*_CHANGED):
        pending: Any = weakref.finalize
        for finalizer, entry in pending._registry.items():
            if getattr(entry.func, "__module__", None) == "torch.library":
                finalizer.atexit = False


def forget_template_folder() -> None:
    with suppress(*_CHANGED):
        if "TORCH_COMPILE_DEBUG_DIR" not in os.environ:
            config: Any = sys.modules["torch._dynamo.config"]
            config.debug_dir_root = os.path.join(os.getcwd(), "torch_compile_debug")


def adjust_when_imported(probe: "Probe") -> None:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    known = set(sys.modules)

    def lift_timeout(timeout: timedelta) -> timedelta:
        # A wait that has begun cannot be extended, so this must be decided before any pause.
        if timeout < _FOR_THE_DEBUGGER and (probe.may_pause or _has_breakpoint(known)):
            probe.keep_time(timeout.total_seconds())
            return _FOR_THE_DEBUGGER
        return timeout

    activity.lift_timeout = lift_timeout

    def adjust() -> None:
        with suppress(*_CHANGED):
            _follow_own_port(sys.modules["torch.distributed.rendezvous"], address, port)
        with suppress(*_CHANGED):
            _watch_new_groups(sys.modules[C10D])
        recorders = set(dir(sys.modules.get("torch._C._distributed_c10d")))
        if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ and recorders & set(_RECORDERS):
            # The default of later versions. Stacks alone miss waits in backward, and all of NCCL's.
            name = "TORCH_FR" if "_dump_fr_trace" in recorders else "TORCH_NCCL_TRACE"
            os.environ.setdefault(f"{name}_BUFFER_SIZE", "2000")

    if C10D in sys.modules:
        adjust()
    else:
        sys.meta_path.insert(0, _AfterImport(C10D, adjust))


class _AfterImport:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _follow_own_port(rendezvous: Any, our_address: str, our_port: int) -> None:
    """A script that picks its own port, as tutorials do, must host its own store there."""
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *args: object, **options: object) -> object:
        if port == our_port:
            return create(our_address, port, *args, **options)
        flag = os.environ.pop(_AGENT_STORE, None)
        try:
            return create(hostname, port, *args, **options)
        finally:
            if flag is not None and os.environ.get("MASTER_PORT") == str(our_port):
                os.environ[_AGENT_STORE] = flag

    rendezvous._create_c10d_store = create_store


def _watch_new_groups(c10d: Any) -> None:
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_group(*args: Any, **options: Any) -> Any:
        timeout = options.get("timeout")
        if timeout and activity.lift_timeout(timeout) != timeout:
            options["timeout"] = _FOR_THE_DEBUGGER
            with suppress(*_CHANGED, IndexError):
                args[4].set_timeout(_FOR_THE_DEBUGGER)
        result = create(*args, **options)
        keep(result[0])
        return result

    c10d._new_process_group_helper = create_group


def _has_breakpoint(known: set[str]) -> bool:
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name not in known:
            with suppress(OSError, TypeError, KeyError):
                path = vars(module)["__file__"]
                if isinstance(path, str) and path.endswith(".py") and not is_installed(path):
                    with open(path, "rb") as source:
                        if _BREAKPOINT.search(source.read()):
                            return True
    return False
