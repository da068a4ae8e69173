"""When `Checkpointer.autosave` saves, and when it ends the script."""

from torchcrew.runtime.preemption import should_stop


class Schedule:
    """Decides, alike on every rank, what each call of `autosave` does."""

    def decide(self, step: int, every: int | None) -> tuple[bool, bool]:
        """Whether this call saves, and whether it then ends the script."""
        stop = should_stop()
        return stop or (every is not None and step % every == 0), stop
