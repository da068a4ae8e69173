"""The parameters that FSDP gathers together, with FSDP's hooks taken out of the model's way.

FSDP never sees a module's arguments, which it would cast and rebuild. It gets an empty tensor, the
token, and hangs its work for the backward pass on that.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from torchcrew.errors import UsageError
from torchcrew.models.places import Place, copy_attributes, inherit
from torchcrew.models.wrapped import is_dtensor
from torchcrew.torch_private.gradients import version_of
from torchcrew.torch_private.sharding import gradient_hooks

_COMPARED_CALLS = 3  # Comparing values waits for the device, so later calls compare only versions.


class Unit:
    """A module that FSDP has sharded. Its places hold whole weights only while it is open."""

    sharding: Any  # The Sharding that it is part of.

    def __init__(self, name: str, module: Any, places: list[Place]) -> None:
        self.name = name
        self.module = module
        self.places = places
        self.layers: list[nn.Module] = []  # Those of its modules that have parameters inside.
        self.has_inner = False  # Whether other units lie inside its module.
        self.depth = 0  # How many running calls keep it open.
        self.in_own_call = False
        self.in_backward = False
        self.shards: list[Tensor] = []
        self.wholes: list[Tensor] = []
        self._unhooked: list[int] = []
        self._kept_whole = False
        self._calls = 0
        self._fingerprints: list[object] = []

    def shard(self, **options: Any) -> None:
        originals = self._read()
        self.blanks = [torch.empty_like(original, device="meta") for original in originals]
        hooks: list[Callable[..., Any]] = []
        names = "register_forward_pre_hook", "register_forward_hook"
        vars(self.module).update(dict.fromkeys(names, lambda hook, **_: hooks.append(hook)))
        try:
            fully_shard(self.module, **options)
        finally:
            for name in names:
                del vars(self.module)[name]
        self._before, self._after = hooks
        self.shards = self._read_from_fsdp()
        for shard, original in zip(self.shards, originals, strict=True):
            inherit(shard, original)
        self._show(self.shards)

    def open(self, token: Tensor) -> Tensor:
        """Gather the weights. The gradients are reduced when backward has passed the new token."""
        if not self.in_backward:
            if self._kept_whole or not self.wholes:
                self.module.reshard()  # The shards may have changed since.
            self._follow_replacements()
            (token,), _ = self._before(self.module, (token,), {})
            if not self.wholes:
                self.wholes = self._read_from_fsdp()
                self._unhooked = list(range(len(self.wholes)))
                for whole, shard in zip(self.wholes, self.shards, strict=True):
                    copy_attributes(whole, shard)
        self._show(self.wholes)
        self._calls += 1
        self._fingerprints = self._fingerprint()
        return token

    def require_unchanged(self) -> None:
        for place, old, new in zip(
            self.places, self._fingerprints, self._fingerprint(), strict=True
        ):
            if old != new:
                raise UsageError(
                    f"The forward pass changes {place.name} in place, as an Embedding with "
                    "max_norm does. Under FSDP that changes a gathered copy, and is lost. Change "
                    "the weight after optimizer.step() instead"
                )

    def close(self, triggers: list[Tensor], on_backward: Callable[[Tensor], None]) -> None:
        """Show the shards again. Backward gathers the weights at the first of `triggers`."""
        if not self.in_backward:
            if triggers:
                triggers = triggers + self._newly_trainable()
            for trigger in triggers:
                trigger.register_hook(on_backward)
            self._after(self.module, (), triggers)
        self.hide()

    def hide(self) -> None:
        """Show the shards, also where FSDP keeps the whole weights for a backward pass."""
        if not self.in_backward:
            self._kept_whole = bool(self.wholes) and self._read_from_fsdp()[0] is not self.shards[0]
        self._show(self.shards)

    def stashed(self) -> list[Tensor]:
        """The tensors that its layers keep in attributes, such as a router's loss."""
        return [v for layer in self.layers for v in vars(layer).values() if type(v) is Tensor]

    def shows_shards(self) -> bool:
        """False only while it is open, or after the script's own `unshard()`."""
        return not self.places or self.places[0].get() is self.shards[0]

    def _newly_trainable(self) -> list[Tensor]:
        """Weights are triggers too, for a loss that comes through no output. Their hooks last."""
        new = [index for index in self._unhooked if self.wholes[index].requires_grad]
        for index in new:
            self._unhooked.remove(index)
            self.wholes[index].register_hook(functools.partial(self._run_hooks, index))
        return [self.wholes[index] for index in new]

    def _run_hooks(self, index: int, gradient: Tensor) -> Tensor:
        """A script puts its hooks on the shard, which autograd never reaches."""
        for hook in gradient_hooks(self.shards[index]):
            gradient = changed if (changed := hook(gradient)) is not None else gradient
        return gradient

    def _follow_replacements(self) -> None:
        """`to_empty` and `load_state_dict(assign=True)` put in new shards."""
        current = self._read()
        if not (self.wholes and current[0] is self.wholes[0]):
            self.shards = current

    def _fingerprint(self) -> list[object]:
        prints: list[object] = []
        for whole in self.wholes:
            local = whole.detach().to_local() if is_dtensor(whole) else whole  # type: ignore[attr-defined]
            total = None
            # A change through .data has no version.
            if self._calls <= _COMPARED_CALLS and local.is_floating_point() and local.itemsize > 1:
                total = repr(local.detach().abs().sum().item())
            prints.append((version_of(whole), local.data_ptr(), total))
        return prints

    def _read(self) -> list[Tensor]:
        return [place.get() for place in self.places]

    def _read_from_fsdp(self) -> list[Tensor]:
        return self._read()

    def _show(self, tensors: list[Tensor]) -> None:
        if tensors and self.places[0].get() is not tensors[0]:
            for place, tensor in zip(self.places, tensors, strict=True):
                place.put(tensor)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            "A model that FSDP has sharded cannot be pickled. Save "
            "torchcrew.full_state_dict(model), or use a Checkpointer"
        )


class Companion(Unit):
    """The weights of one type, from all units in which most weights have another.

    FSDP allows one type in a unit. These are sharded in a module outside the model, and are whole
    during any call of it.
    """

    def __init__(self, name: str, places: list[Place]) -> None:
        super().__init__(name, nn.Module(), places)
        self._known: list[int] = []

    def shard(self, **options: Any) -> None:
        self._hand_over()
        super().shard(**options)

    def _follow_replacements(self) -> None:
        super()._follow_replacements()
        with torch.no_grad():
            known = [*map(id, self.shards), self.shards[0].to_local().data_ptr()]  # type: ignore[attr-defined]
        if known != self._known:
            self._known = known
            self._hand_over()
            self.module.load_state_dict({}, strict=False)  # After a load, FSDP looks again.

    def _hand_over(self) -> None:
        for index, tensor in enumerate(self._read()):
            setattr(self.module, str(index), tensor)

    def _read_from_fsdp(self) -> list[Tensor]:
        return list(self.module.parameters())
