"""Refusing a loop that calls `autosave` before the scheduler's step, which a resume would skip."""

from torch.optim.lr_scheduler import LRScheduler

from torchcrew.checkpoint.capture import State
from torchcrew.data.loader import ShardedLoader
from torchcrew.errors import UsageError
from torchcrew.runtime import updates

TELLING_CALL = 3  # Late enough to tell a step for each batch from one for each epoch.


def refuse_late_schedulers(state: State) -> None:
    """Call it at the `TELLING_CALL`. Such a scheduler has followed all steps but the last."""
    if any(map(_has_one_batch, state.values())):  # A resume repeats the epoch's closing work.
        return
    for name, value in state.items():
        if isinstance(value, LRScheduler) and {"last_epoch", "optimizer"} <= vars(value).keys():
            steps = updates.counts.get(value.optimizer)
            if steps == TELLING_CALL == value.last_epoch + 1:
                raise UsageError(
                    f"autosave is called before {name}.step(), so each resume would "
                    "skip one of its steps. Call autosave after it"
                )


def _has_one_batch(value: object) -> bool:
    try:
        return isinstance(value, ShardedLoader) and len(value) == 1
    except TypeError:  # It has no length.
        return False
