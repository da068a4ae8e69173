"""The part of DistributedDataParallel that stands in for the model: attributes, items and keys."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchcrew.models.ddp.base import Base
from torchcrew.models.wrapped import unwrap

# Python and torch.compile look for these to learn what the wrapper itself is.
_OWN_PREFIXES = ("__", "_torch")


class PassThrough(Base):
    """A DDP whose model answers for every attribute that the wrapper lacks."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._is_ready or name.startswith(_OWN_PREFIXES):
                raise
        value = getattr(self.module, name)
        if inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
            return self._as_own(value)
        if callable(value) or isinstance(value, nn.Parameter):
            self._expect_other_paths()
        return value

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
        item = self.module[key]
        self._expect_other_paths()
        return item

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
