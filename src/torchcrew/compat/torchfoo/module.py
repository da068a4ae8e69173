"""The names of `torchfoo.module`."""

from torch import nn

from torchcrew.errors import UsageError
from torchcrew.models.wrap import wrap_model

__all__ = ["count_parameters", "make_ddp"]

_COUNTED = {"all": (True, False), "trainable": (True,), "frozen": (False,)}


def make_ddp(m: nn.Module, find_unused_parameters: bool = False) -> nn.Module:
    """Wrap a module in DDP, with BatchNorm synchronised. A lone process gets it back as it is."""
    return wrap_model(m, find_unused_parameters=find_unused_parameters)


def count_parameters(m: nn.Module, only: str = "all") -> int:
    """The number of "all", "trainable" or "frozen" parameter values. Tied ones count once."""
    if only not in _COUNTED:
        raise UsageError(f'only={only!r} is unknown: use "all", "trainable" or "frozen"')
    return sum(p.numel() for p in m.parameters() if p.requires_grad in _COUNTED[only])
