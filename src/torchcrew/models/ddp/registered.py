"""Gradients that the user hands in one by one."""

from collections import deque

from torch import Tensor

from torchcrew.errors import UsageError
from torchcrew.models.ddp import groups
from torchcrew.models.ddp.averager import Averager, Pending
from torchcrew.models.ddp.timeline import Span


class Registered:
    """Keeps at most `limit` reductions under way, and their results until they are collected."""

    def __init__(self, averager: Averager, limit: int) -> None:
        self._averager = averager
        self._limit = limit
        self._results: list[tuple[int, Tensor, Tensor]] = []  # Index, the user's tensor, the mean.
        self._spans: list[Span] = []
        self.under_way: deque[Pending] = deque()

    def __bool__(self) -> bool:
        return bool(self._results)

    def add(self, index: int, gradient: Tensor) -> None:
        self._check_fit(index, gradient)
        self._wait(leave=self._limit - 1)
        # A copy, since backward may still be reading the original, or adding to it.
        mean = self._averager.roster.conform(index, gradient.detach()).clone()
        self.under_way.append(self._averager.start((index,), [mean]))
        self._results.append((index, gradient, mean))

    def collect(self) -> tuple[set[int], list[Span]]:
        """Store each mean as its parameter's gradient. Returns the parameters and the times."""
        results, spans = self.discard()
        roster = self._averager.roster
        self._check_order([roster.names[index] for index, _, _ in results])
        for index, gradient, mean in results:
            parameter = roster.parameters[index]
            # An expanded tensor, as the backward of sum() makes, cannot be written to.
            writable = gradient.layout == mean.layout and (
                gradient.is_sparse or 0 not in gradient.stride()
            )
            if writable:
                gradient.detach().copy_(mean)
            if not (writable and parameter.grad is gradient):
                parameter.grad = mean
        return {index for index, _, _ in results}, spans

    def discard(self) -> tuple[list[tuple[int, Tensor, Tensor]], list[Span]]:
        """Wait for everything, and forget it, even if the wait fails."""
        results, spans = self._results, self._spans
        try:
            self._wait(leave=0)
        finally:
            self._results, self._spans = [], []
            self.under_way.clear()
        return results, spans

    def _wait(self, leave: int) -> None:
        while len(self.under_way) > leave:
            self._spans.append(self.under_way.popleft().finish())

    def _check_fit(self, index: int, gradient: object) -> None:
        name, parameter = (
            self._averager.roster.names[index],
            self._averager.roster.parameters[index],
        )
        if _describe(gradient) != _describe(parameter):
            raise UsageError(
                f"register_gradient_async({name!r}, ...) got {_describe(gradient)}. Pass "
                f"{_describe(parameter)}, such as the parameter's .grad after backward"
            )

    def _check_order(self, names: list[str]) -> None:
        """A process group adds up whatever it is given. Shared memory has compared the names."""
        group = self._averager.group
        if not names or group is None or self._averager.link is not None:
            return
        if orders := groups.gather_unless_equal(group, names):
            seen = "; ".join(f"rank {rank}: {', '.join(order)}" for rank, order in orders.items())
            raise UsageError(
                f"The ranks are out of step ({seen}). Every rank must call "
                "register_gradient_async() in the same order and with the same names"
            )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return "None" if value is None else f"a {type(value).__name__}"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
