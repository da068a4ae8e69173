"""Gradients that no reduction is waiting for, which torch's class leaves on their rank.

They come from a method other than forward, a layer that is called by itself, a second backward
pass, or a layer that several reentrant checkpoints share.
"""

import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torchcrew.models.reductions import on_gradients
from torchcrew.torch_private.autograd import untraced
from torchcrew.torch_private.reducer import after_whole_backward


class UnexpectedGradients:
    """Hooks that call `reduce` after a backward pass with a gradient that `is_unexpected`.

    That is asked of a pass's first gradient, and of any that is its parameter's second. Both are
    methods of the wrapper, which the hooks do not keep alive.
    """

    def __init__(self, is_unexpected: Callable[[bool], bool], reduce: Callable[[], None]) -> None:
        self._is_unexpected = weakref.WeakMethod(is_unexpected)
        self._reduce = weakref.WeakMethod(reduce, lambda _: self.close())
        self._handles: list[RemovableHandle] = []
        self._seen: set[int] = set()
        self._found = False

    def __bool__(self) -> bool:
        return bool(self._handles)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        self.close()
        self._handles = on_gradients(parameters, self._on_gradient)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def forget(self) -> None:
        """A backward pass that raises never ends."""
        self._seen.clear()
        self._found = False

    @untraced
    def _on_gradient(self, parameter: Tensor) -> None:
        is_first, is_repeat = not self._seen, id(parameter) in self._seen
        self._seen.add(id(parameter))
        if is_first:
            after_whole_backward(self._end)
        if (is_first or is_repeat) and (ask := self._is_unexpected()):
            self._found = self._found or ask(is_repeat)

    @untraced
    def _end(self) -> None:
        found = self._found
        self.forget()
        if found and (reduce := self._reduce()):
            reduce()
