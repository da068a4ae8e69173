"""The hooks that a rank puts in torch.distributed, for scripts that start their own groups.

Nothing here imports torch: a rank that was not forked does so when its script does.
"""

import functools
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from time import time
from types import ModuleType
from typing import Any

from torchcrew.torch_private import recorder
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.groups import keep

_OPTIMIZER = "torch.optim.optimizer"
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

ChooseTimeout = Callable[[timedelta], timedelta]
HostStore = Callable[[int], None]  # Serves this port on loopback, in place of torch.
OnGroup = Callable[[str, Sequence[int], str], None]  # Its name, global ranks if not all, backend.


def install(choose_timeout: ChooseTimeout, on_group: OnGroup, host_privately: HostStore) -> None:
    """Hook into torch.distributed now, or as soon as the script has imported it."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    local_ranks = int(os.environ["WORLD_SIZE"]) if os.environ["GROUP_WORLD_SIZE"] == "1" else 0

    def hook() -> None:
        recorder.turn_on()
        if available(Feature.OWN_PORT):
            rendezvous = sys.modules["torch.distributed.rendezvous"]
            _follow_own_port(rendezvous, address, port, local_ranks, host_privately)
        if available(Feature.GROUP_HOOK):
            _watch_new_groups(sys.modules[recorder.C10D], choose_timeout, on_group)

    _once_imported(recorder.C10D, hook)


def keep_store_private(host_privately: HostStore, local_ranks: int) -> None:
    """Only that part of `install`, for ranks of one host whose launcher hosts no store."""
    address = os.environ["MASTER_ADDR"]

    def hook() -> None:
        if available(Feature.OWN_PORT):
            rendezvous = sys.modules["torch.distributed.rendezvous"]
            _follow_own_port(rendezvous, address, -1, local_ranks, host_privately)

    _once_imported(recorder.C10D, hook)


def note_optimizer_steps(steps: deque[tuple[float, int]]) -> None:
    """Add the time and the optimizer's id at each step, except in a graph that this would break."""

    def register() -> None:
        torch = sys.modules["torch"]

        def hook(optimizer: object, *_: object) -> None:
            if not torch.compiler.is_dynamo_compiling():
                steps.append((time(), id(optimizer)))

        sys.modules[_OPTIMIZER].register_optimizer_step_post_hook(hook)

    _once_imported(_OPTIMIZER, register)


def _once_imported(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def notice_imports() -> None:
    """For modules that have entered sys.modules by no finder, as preloaded ones do."""
    for finder in [each for each in sys.meta_path if isinstance(each, _AfterImport)]:
        finder.run_if_imported()


class _AfterImport:
    """An import hook that calls a function once a module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def run_if_imported(self) -> None:
        if self._name in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._then()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.run_if_imported()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _follow_own_port(
    rendezvous: Any, our_address: str, our_port: int, local_ranks: int, host_privately: HostStore
) -> None:
    """A script that picks its own port, as tutorials do, must host its own store there.

    `local_ranks` is the world size of a run on one host, and otherwise 0.
    """
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(*args: Any, **options: Any) -> object:
        call = inspect.signature(create).bind(*args, **options)
        if call.arguments["port"] == our_port:
            call.arguments["hostname"] = our_address
            return create(*call.args, **call.kwargs)
        port = call.arguments["port"]
        if call.arguments.get("world_size") == local_ranks and 0 < port < 2**16:
            call.arguments["hostname"] = our_address
            if call.arguments.get("rank") == 0:
                host_privately(port)
        flag = os.environ.pop(_AGENT_STORE, None)
        try:
            return create(*call.args, **call.kwargs)
        finally:
            if flag is not None and os.environ.get("MASTER_PORT") == str(our_port):
                os.environ[_AGENT_STORE] = flag

    rendezvous._create_c10d_store = create_store


def _watch_new_groups(c10d: Any, choose_timeout: ChooseTimeout, on_group: OnGroup) -> None:
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_group(*args: Any, **options: Any) -> Any:
        call = inspect.signature(create).bind(*args, **options)
        given = call.arguments
        if (timeout := given.get("timeout")) and (chosen := choose_timeout(timeout)) != timeout:
            given["timeout"] = chosen
            with suppress(*recorder.CHANGED):
                given["store"].set_timeout(chosen)
        result = create(*call.args, **call.kwargs)
        with suppress(*recorder.CHANGED):
            if isinstance(group := result[0], c10d.ProcessGroup):  # Not on a rank outside it.
                keep(group)
                backend = c10d.get_backend_config(group)
                on_group(given["group_name"], given["global_ranks_in_group"], backend)
        return result

    c10d._new_process_group_helper = create_group


def beneath_rank_prefix(hook: Any) -> Any:
    """The hook that init_process_group has wrapped, in order to put the rank before each line."""
    with suppress(*recorder.CHANGED):
        while hook.__name__ == "_distributed_excepthook":
            hook = inspect.getclosurevars(hook).nonlocals["old_hook"]
    return hook
