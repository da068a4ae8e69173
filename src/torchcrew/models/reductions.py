"""The moments at which a model's gradients are reduced, and so all its ranks are in one place."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchcrew.models.wrapped import is_dtensor, is_sharded
from torchcrew.torch_private.autograd import in_backward, untraced
from torchcrew.torch_private.features import Feature, available
from torchcrew.torch_private.reducer import after_whole_backward


class Listener(Protocol):
    """Something that communicates at some of these moments, and so cannot leave a rank waiting."""

    def is_due(self, number: int) -> bool:
        """Whether it acts after this reduction. The first is number 1."""

    def before_forward(self, inputs: Any) -> None:
        """A forward pass with gradients begins, and the next reduction is due."""

    def after_reduction(self) -> None:
        """Collective."""


class Reductions:
    """A count of one model's reductions, which is equal on all its ranks."""

    def __init__(self) -> None:
        self.count = 0
        self.listener: Listener | None = None
        self.is_held_back = False  # The script has used no_sync since the last one.
        self.is_custom = False  # A comm hook makes them, which may leave the ranks apart.
        self.is_irregular = False  # They cannot be seen, or under join() some ranks skip them.
        self._has_happened: Callable[[], bool] | None = None

    @property
    def is_due(self) -> bool:
        """Whether the listener waits for the next one."""
        if self.listener is None or self.is_irregular:
            return False
        return self.listener.is_due(self.count + 1)

    @property
    def is_expected(self) -> bool:
        self.catch_up()
        return self._has_happened is not None

    def expect(self, has_happened: Callable[[], bool] | None) -> None:
        """The next one is not due, and no hook will announce it."""
        self._has_happened = has_happened

    def catch_up(self) -> None:
        if self._has_happened is not None and self._has_happened():
            self.count += 1
            self.is_held_back, self._has_happened = False, None

    def before_forward(self, inputs: Any) -> None:
        if self.listener is not None and self.is_due:
            self.listener.before_forward(inputs)

    def add(self) -> None:
        """One has just ended."""
        is_due = self.is_due
        self.count += 1
        self.is_held_back = False
        if self.listener is not None and is_due:
            self.listener.after_reduction()


class _ShardedReductions(Reductions):
    """FSDP runs a shard's hooks when it has reduced its gradient, and so not under no_sync."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._handles: dict[int, RemovableHandle] = {}
        self._first = 0
        self._is_running = False
        self.follow(model)

    def follow(self, model: nn.Module) -> None:
        """`to_empty` and `load_state_dict(assign=True)` replace the shards."""
        self._is_running = False  # It stays set when backward raises.
        first = next(filter(is_dtensor, model.parameters()), None)
        if first is not None and not (self.count and id(first) == self._first):
            self._first = id(first)
            for shard in filter(is_dtensor, model.parameters()):
                if handle := self._handles.pop(id(shard), None):
                    handle.remove()
                for handle in on_gradients([shard], self._on_shard):
                    self._handles[id(shard)] = handle

    def _on_shard(self, shard: Tensor) -> None:
        if not self._is_running:
            self._is_running = True
            after_whole_backward(self._end)

    def _end(self) -> None:
        self._is_running = False
        self.add()


_sharded: "weakref.WeakKeyDictionary[nn.Module, _ShardedReductions]" = weakref.WeakKeyDictionary()


def reductions_of(model: nn.Module) -> Reductions:
    """Call it once, on the model that wrap_model returns."""
    if is_sharded(model) and available(Feature.BACKWARD_CALLBACK):
        model.register_forward_pre_hook(_before_sharded_forward, prepend=True, with_kwargs=True)
        return _sharded.setdefault(model, _ShardedReductions(model))
    if isinstance(reductions := vars(model).get("_reductions"), Reductions):
        return reductions
    reductions = Reductions()
    reductions.is_irregular = True  # torch's own DistributedDataParallel shows none.
    return reductions


@untraced
def _before_sharded_forward(model: nn.Module, args: Any, kwargs: Any) -> None:
    if (reductions := _sharded.get(model)) and torch.is_grad_enabled() and not in_backward():
        reductions.follow(model)
        reductions.before_forward((args, kwargs))


def on_gradients(
    parameters: Iterable[Tensor], hook: Callable[[Tensor], None]
) -> list[RemovableHandle]:
    """Call `hook` when a parameter has got a gradient, also one that is unfrozen only later."""
    handles = []
    for parameter in filter(can_train, parameters):
        was = parameter.requires_grad
        handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
        parameter.requires_grad_(was)
    return handles


def can_train(parameter: Tensor) -> bool:
    is_real_number = parameter.is_floating_point() or parameter.is_complex()
    return is_real_number and not parameter.is_inference()
