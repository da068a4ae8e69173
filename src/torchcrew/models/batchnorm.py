"""BatchNorm over the batches of all ranks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from torchcrew.runtime.shares import current_share

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class BatchNorm(_BatchNorm):
    """Stands in for torch's SyncBatchNorm on CPU, where DDP refuses it."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")


@dataclass
class _Peers:
    """The groups to sum over, one after another. None is the default group."""

    groups: Sequence[dist.ProcessGroup | None]

    def __deepcopy__(self, memo: object) -> "_Peers":
        return self  # A process group cannot be copied.


def batchnorm_layers(model: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def is_synchronised(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward


def synchronise(
    layer: _BatchNorm, groups: Sequence[dist.ProcessGroup | None], device_type: str
) -> None:
    """Make `layer` train on the joined batch of `groups`, in place.

    Its parameters, hooks and state-dict keys stay, and so does a subclass's own forward.
    """
    if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is not None:
        groups = [layer.process_group]
    if type(layer) in (*_STOCK, nn.SyncBatchNorm):
        if device_type != "cpu" and len(groups) == 1:
            layer.__class__ = nn.SyncBatchNorm
            vars(layer)["process_group"] = groups[0]
        elif type(layer) is nn.SyncBatchNorm:
            layer.__class__ = BatchNorm  # type: ignore[assignment]
    layer.forward = functools.partial(_forward, layer, _Peers(groups))  # type: ignore[method-assign]


@torch.compiler.disable
def _forward(layer: _BatchNorm, peers: _Peers, /, *args: Any, **kwargs: Any) -> Any:
    forward: Callable[..., Any] = type(layer).forward
    if not (layer.training and dist.is_initialized()):
        return forward(layer, *args, **kwargs)
    if type(layer) is nn.SyncBatchNorm:
        if not current_share().padded:
            return forward(layer, *args, **kwargs)
        forward = _BatchNorm.forward  # torch's kernels cannot leave a rank's repeats out.
    with _Joined(peers):
        return forward(layer, *args, **kwargs)


class _Joined(TorchFunctionMode):
    """Replaces the one call that needs the other ranks, and leaves the rest to the layer."""

    def __init__(self, peers: _Peers) -> None:
        self.peers = peers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return _normalise(self.peers, *args, **kwargs)
        return func(*args, **(kwargs or {}))


class _Sum(torch.autograd.Function):
    """A sum over ranks. Its gradient is the same sum, so it can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: _Peers) -> Tensor:
        ctx.peers = peers
        total = tensor.clone(memory_format=torch.contiguous_format)
        for group in peers.groups:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.peers), None


def _normalise(
    peers: _Peers,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    counted = values if current_share().weight else values[:0]
    count, mean, variance = _joined_moments(counted, peers)
    if count == 1:
        raise ValueError(
            "BatchNorm needs more than 1 value per channel when training, and all ranks together "
            "hold 1. Pass drop_last=True to the DataLoader"
        )
    if count == 0:
        return input.clone()
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.copy_(torch.lerp(running_mean.double(), mean, momentum))
            unbiased = variance * count / (count - 1)
            running_var.copy_(torch.lerp(running_var.double(), unbiased, momentum))

    def by_channel(tensor: Tensor) -> Tensor:
        return tensor.to(values.dtype).view(-1, *[1] * (input.dim() - 2))

    scale = torch.rsqrt(variance + eps)
    output = (values - by_channel(mean)) * by_channel(scale if weight is None else scale * weight)
    return (output if bias is None else output.add_(by_channel(bias))).to(input.dtype)


def _joined_moments(values: Tensor, peers: _Peers) -> tuple[int, Tensor, Tensor]:
    """The count, mean and variance of each channel over all ranks, in one collective."""
    channels = values.shape[1]
    others = [0, *range(2, values.dim())]
    count = values.numel() // channels
    if count:
        variance, mean = torch.var_mean(values, others, correction=0)
    else:
        # Zeros that depend on the input, so that this rank joins the collective in backward too.
        variance = mean = values.sum(others)
    # In double precision, a variance survives being added to the square of a large mean.
    mean = mean.double()
    sums = count * torch.cat([mean.new_ones(1), mean, variance + mean**2])
    total, first, second = _Sum.apply(sums, peers).split([1, channels, channels])
    count = int(total.item())
    mean = first / max(count, 1)
    return count, mean, (second / max(count, 1) - mean**2).clamp(min=0)
