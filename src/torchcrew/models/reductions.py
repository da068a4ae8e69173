"""The moments at which a model's gradients are reduced, and so all its ranks are in one place."""

from typing import Any, Protocol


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
        self.listeners: list[Listener] = []
        self.is_held_back = False  # The script has used no_sync since the last one.
        self.has_joined = False  # Since join(), the ranks may have taken different steps.

    def due(self) -> list[Listener]:
        """Those that wait for the next reduction."""
        return [] if self.has_joined else [x for x in self.listeners if x.is_due(self.count + 1)]

    def before_forward(self, inputs: Any) -> None:
        for listener in self.due():
            listener.before_forward(inputs)

    def add(self) -> None:
        """A reduction has just ended."""
        due = self.due()
        self.count += 1
        self.is_held_back = False
        for listener in due:
            listener.after_reduction()
