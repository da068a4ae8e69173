"""What the checks say, and whether that stops the run or is one line."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping

from torchcrew.errors import TorchcrewError
from torchcrew.text import rank_list, some


class CheckFailed(TorchcrewError):
    """The ranks are not training one sound model."""

    def __str__(self) -> str:
        return f"{super().__str__()}. TORCHCREW_CHECKS=0 turns this check off"


def are_checks_on() -> bool:
    return os.environ.get("TORCHCREW_CHECKS") != "0"


def warn(text: str) -> None:
    # With no source file to quote, Python prints one line.
    warnings.warn_explicit(text, RuntimeWarning, "torchcrew", 0, module="torchcrew")


def nan(names_by_rank: Mapping[int, list[str]], when: str) -> CheckFailed | None:
    names = dict.fromkeys(name for names in names_by_rank.values() for name in names)
    if not names:
        return None
    ranks = rank_list(rank for rank, names in names_by_rank.items() if names)
    return CheckFailed(
        f"Weights have turned NaN {when}: {some(names)} on {ranks}. The likely cause is a "
        "learning rate that is too high, a NaN in the data, or float16 without loss scaling. Go "
        "back to an earlier checkpoint, and lower the rate or clip the gradients"
    )


def differ(names: Iterable[str], ranks: Collection[int]) -> str:
    first, second = ranks
    listed = list(names)
    return f"{some(listed)} differ{'s' * (len(listed) == 1)} between ranks {first} and {second}"


MAX_NORM = (
    "An embedding with max_norm rescales only the rows that its own rank looks up. Leave max_norm "
    "out, and call weight.data.renorm_(2, 0, max_norm) after each optimizer step"
)
LEARNING_RATES = (
    "Their learning rates differ too, likely because a scheduler steps on some ranks only, or on "
    "each rank's own loss. Step it on every rank, and average its metric with torchcrew.all_reduce"
)
BYPASSED = (
    "Likely the loss comes from unwrap(model), model.module or the model from before wrapping. "
    "Train through the model that wrap_model returned, which has the same methods. For steps that "
    "are meant to be local, use torchcrew.no_sync, or a copy.deepcopy of the plain model"
)
UNKNOWN_CAUSE = (
    "Likely a step, a load or a change of the weights or gradients was made on some ranks only, "
    "from a rank's own data or random numbers, or through unwrap(model). Make it alike on every "
    "rank, and draw noise for weights from a torch.Generator that all ranks seed alike. "
    "For steps that are meant to be local, use torchcrew.no_sync"
)


def drift(difference: str, when: str, cause: str) -> CheckFailed:
    return CheckFailed(f"The replicas have drifted apart {when}: {difference}. {cause}")


def local_steps(difference: str) -> str:
    return (
        f"The replicas are not equal: {difference}. That is expected of local SGD. Otherwise the "
        "optimizer likely steps after a backward pass under no_sync, or a comm hook or join() has "
        "left the ranks apart: run each step's last backward pass outside no_sync, on every rank"
    )


def rounding(difference: str) -> str:
    return (
        f"The replicas are equal only up to rounding: {difference}. Likely the ranks have "
        "different hardware or numbers of threads: give them the same for equal bits"
    )


def overwritten(difference: str) -> CheckFailed:
    return CheckFailed(
        f"Buffers are overwritten: {difference}, and each forward pass starts from the first "
        "rank's, so what the others add is lost. Update them from torchcrew.all_reduce of the "
        "batch's statistics, or pass broadcast_buffers=False to keep each rank's own"
    )


def unreduced(difference: str, when: str) -> CheckFailed:
    return CheckFailed(
        f"Parameters outside the wrapped model have drifted apart {when}: {difference}. They "
        "began equal and are trained with it, but nothing averages their gradients. Give the "
        "module that holds them to wrap_model too, or make it part of the model. If each rank is "
        "meant to have its own, initialise them differently on each"
    )


def added_later(names: Iterable[str]) -> CheckFailed:
    return CheckFailed(
        f"Parameters were added to a sharded model after wrap_model: {some(names)}. Nothing "
        "averages their gradients. Add the layer before wrap_model, or give it to wrap_model by "
        "itself and keep it outside the model"
    )


def own_parameters(difference: str) -> str:
    return (
        f"Each rank has its own parameters outside any wrapped model: {difference}. If they are "
        "meant to be shared, give the module that holds them to wrap_model, and use what it returns"
    )


def same_batch(model: str) -> str:
    return (
        f"All ranks train {model} on the same batches, so more ranks add nothing. Likely they draw "
        "them with the same seed, or from a loader that is not sharded. Pass the loader through "
        "torchcrew.shard, or call torchcrew.seed_everything(seed, per_rank=True) after wrap_model"
    )


def no_gradient(optimizer: str, names: Iterable[str]) -> str:
    return (
        f"{optimizer} has trained nothing in its first steps: {some(names)} got no gradient. "
        "Likely it holds another copy of the model, the loss does not use them, or zero_grad() "
        "comes between backward() and step(). Build it from the wrapped model's parameters(), and "
        "clear the gradients before backward()"
    )


def no_reduction(optimizer: str, names: Iterable[str]) -> str:
    return f"{optimizer} steps on gradients that were not reduced: {some(names)}. {BYPASSED}"
