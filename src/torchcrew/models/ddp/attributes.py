"""The part of DistributedDataParallel that stands in for the model: attributes, items and keys."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torchcrew.models.ddp.base import Base
from torchcrew.models.forwards import is_replaced, replace_forward
from torchcrew.models.losses import marking
from torchcrew.models.wrapped import unwrap
from torchcrew.runtime import rank_streams
from torchcrew.runtime.nested import leaves
from torchcrew.torch_private.autograd import in_backward, untraced

# Python and torch.compile look for these to learn what the wrapper itself is.
_OWN_PREFIXES = ("__", "_torch")

# The layers that a script has taken from a wrapper, and may call by themselves.
_handed_out: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[PassThrough]]"
_handed_out = weakref.WeakKeyDictionary()


class PassThrough(Base):
    """A DDP whose model answers for every attribute that the wrapper lacks."""

    _is_in_call = False

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._is_ready or name.startswith(_OWN_PREFIXES):
                raise
        value = getattr(self.module, name)
        if inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
            return self._as_own(value)
        return self._hand_out(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._belongs_to_model(name):
            super().__setattr__(name, value)
            return
        setattr(self.module, name, value)
        if isinstance(value, nn.Module | nn.Parameter):
            self._expect_other_paths(changed=True)

    def __delattr__(self, name: str) -> None:
        if self._belongs_to_model(name):
            delattr(self.module, name)
            self._expect_other_paths(changed=True)
        else:
            super().__delattr__(name)

    def __getitem__(self, key: Any) -> Any:
        return self._hand_out(self.module[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value
        self._expect_other_paths(changed=True)

    def __contains__(self, item: object) -> bool:
        return item in self.module

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        return True  # Else `if model:` would ask for its length.

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load the plain model's state, or the wrapper's own, whose keys begin with "module."."""
        plain = unwrap(self)
        own, bare = (len(each.state_dict().keys() & set(state_dict)) for each in (self, plain))
        load = super().load_state_dict if own > bare else plain.load_state_dict
        if not assign:  # A model's own load_state_dict may not know the argument.
            return load(state_dict, strict)
        result = load(state_dict, strict, assign)
        self._expect_other_paths(changed=True)
        return result

    def _belongs_to_model(self, name: str) -> bool:
        if not self._is_ready or name in vars(self) or hasattr(type(self), name):
            return False
        if name in ("module", "buffer_hook"):  # torch sets the second one late.
            return False
        return not name.startswith("_") or hasattr(self.module, name)

    def _as_own(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Calling it communicates nothing, so one rank alone may generate or save."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._call_method(method, args, kwargs)

        return call

    def _call_method(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        was_reached, count = self._is_reached, self._reductions.count
        self._expect_other_paths()
        with ExitStack() as hooks:
            if self._weighs_samples and self.module.training:
                model = self.module
                before, after = rank_streams.before_forward, rank_streams.after_forward
                hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(model.register_forward_hook(after, always_call=True))
            output = self._call_part(method, args, kwargs)
        if self._reductions.count == count and not any(t.requires_grad for t in leaves(output)):
            vars(self)["_is_reached"] = was_reached  # It may have been one rank's generate().
        return self._hand_out(output) if isinstance(output, nn.Module) else output

    def _call_part(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Weigh and check a call that stands in for forward."""
        trains = self._weighs_samples and torch.is_grad_enabled() and not in_backward()
        if self._is_in_call or not (trains and leaves((args, kwargs))):
            return function(*args, **kwargs)
        self._reductions.before_forward((args, kwargs))
        marking.before_forward(self, args, kwargs)
        self._is_in_call = True
        try:
            return marking.after_forward(self, args, function(*args, **kwargs))
        finally:
            self._is_in_call = False

    @untraced
    def _hand_out(self, value: Any) -> Any:
        if callable(value) or isinstance(value, nn.Parameter):
            self._expect_other_paths()
        if isinstance(value, nn.Module) and value not in _handed_out:
            own = set(self.module.modules())
            for layer in value.modules():
                if layer in own and next(layer.parameters(), None) is not None:
                    _handed_out[layer] = weakref.ref(self)
                    if not is_replaced(layer, _forward_of_part):
                        replace_forward(layer, _forward_of_part, layer, layer.forward)
        return value

    def _before_forward(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        if _handed_out and torch.is_grad_enabled() and not self._has_other_paths:
            for layer in [layer for layer, owner in _handed_out.items() if owner() in (self, None)]:
                del _handed_out[layer]
                _restore_forward(layer)
        result = super()._before_forward(inputs, kwargs)
        vars(self)["_is_in_call"] = True
        return result

    def _after_forward(self, output: Any, bypass: bool) -> Any:
        vars(self)["_is_in_call"] = False
        return super()._after_forward(output, bypass)


def _forward_of_part(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    wrapper = (
        _handed_out[layer]() if layer in _handed_out else None
    )  # A copy of the layer has none.
    return wrapper._call_part(forward, args, kwargs) if wrapper else forward(*args, **kwargs)


def _restore_forward(layer: Any) -> None:
    if getattr(layer.forward, "func", None) is _forward_of_part:
        original = vars(layer).pop("forward").args[1]
        if original != layer.forward:
            layer.forward = original
