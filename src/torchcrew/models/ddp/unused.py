"""The error for a backward pass that left parameters out."""

from collections.abc import Mapping, Sequence

from torchcrew.errors import TorchcrewError
from torchcrew.text import rank_list, some

_NAMES_SHOWN = 20
_REMEDY = (
    "Pass find_unused_parameters=True, freeze them, or use them in the loss. If another "
    "backward() is to reach them before the next forward, pass "
    "overlap_config=OverlapConfig(detect_unused_parameters=False)"
)
_REMEDY_IF_TOLERANT = (
    "With static_graph=True, every step must use the same parameters. With "
    "find_unused_parameters=True, compute the loss from tensors that forward returns, alone or "
    "in lists, tuples, dicts or dataclasses"
)


class UnusedParameters(TorchcrewError, RuntimeError):
    """A RuntimeError, like the one that torch raises a step later."""


def unused_error(unused: Mapping[int, Sequence[str]], tolerant: bool = False) -> UnusedParameters:
    """Name each rank's `unused` parameters. A `tolerant` model already expects some."""
    ranks_of: dict[str, list[int]] = {}
    for rank, names in unused.items():
        if names:
            ranks_of.setdefault(name_some(names), []).append(rank)
    lists = "; ".join(f"{names} on {rank_list(ranks)}" for names, ranks in ranks_of.items())
    remedy = _REMEDY_IF_TOLERANT if tolerant else _REMEDY
    return UnusedParameters(f"Unused parameters got no gradient in backward: {lists}. {remedy}")


def name_some(names: Sequence[str]) -> str:
    return some(names, _NAMES_SHOWN)
