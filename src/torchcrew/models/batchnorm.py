"""BatchNorm over the batches of all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchcrew.models.forwards import is_replaced, replace_forward
from torchcrew.runtime.shares import current_share
from torchcrew.torch_private.autograd import untraced

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class CpuSyncBatchNorm(nn.BatchNorm1d):
    """The class of a SyncBatchNorm on CPU, where DDP refuses torch's. It is pickled as torch's."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(2) if input.dim() > 3 else input).reshape_as(input)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (nn.SyncBatchNorm,), self.__getstate__()


@dataclass
class Groups:
    """The groups to sum over, one after another. None is the default group."""

    groups: Sequence[dist.ProcessGroup | None]

    def __deepcopy__(self, memo: object) -> "Groups":
        return self  # A process group cannot be copied.


def tracking_instance_norms(model: nn.Module) -> list[nn.Module]:
    """Those that keep running statistics, which are means over the batch."""
    kinds = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
    return [
        each for each in model.modules() if isinstance(each, kinds) and each.track_running_stats
    ]


def is_synchronised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) or is_replaced(layer, joined_forward)


def synchronise(layer: Any, peers: Groups, device_type: str) -> None:
    """Make `layer` train on the global batch of `peers`, in place.

    Its parameters, hooks and state-dict keys stay, and so does a subclass's own forward.
    """
    if isinstance(layer, nn.SyncBatchNorm) and layer.process_group is not None:
        peers = Groups([layer.process_group])
    if type(layer) in (*_STOCK, nn.SyncBatchNorm):
        if device_type != "cpu" and len(peers.groups) == 1:
            layer.__class__ = nn.SyncBatchNorm
            layer.process_group = peers.groups[0]
            return
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = CpuSyncBatchNorm  # type: ignore[assignment]
    _join(layer, peers)


def prepare_for_padding(model: nn.Module) -> None:
    """Take over from torch's SyncBatchNorm, whose kernels cannot leave a rank's repeats out."""
    for layer in model.modules():
        if type(layer) is nn.SyncBatchNorm and layer.training:
            _join(layer, Groups([layer.process_group]))


def _join(layer: nn.Module, peers: Groups) -> None:
    if not is_replaced(layer, joined_forward):
        replace_forward(layer, joined_forward, layer, peers)


@untraced
def joined_forward(layer: Any, peers: Groups, /, *args: Any, **kwargs: Any) -> Any:
    forward: Callable[..., Any] = type(layer).forward
    if not (layer.training and dist.is_initialized()):
        return forward(layer, *args, **kwargs)
    if type(layer) is nn.SyncBatchNorm:
        (input,) = *args, *kwargs.values()
        if not (current_share().padded or input.is_cpu):
            return forward(layer, input)
        forward = nn.BatchNorm1d.forward  # It leaves the check of dimensions to the layer.
    with _Joined(peers):
        return forward(layer, *args, **kwargs)


class _Joined(TorchFunctionMode):
    """A mode that replaces the one call that needs the other ranks, and leaves the rest alone."""

    def __init__(self, peers: Groups) -> None:
        self.peers = peers

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return _normalise(self.peers, *args, **kwargs)
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.instance_norm and kwargs["running_mean"] is not None:
            _join_running(self.peers, len(result), kwargs["running_mean"], kwargs["running_var"])
        return result


@torch.no_grad()
def _join_running(peers: Groups, samples: int, mean: Tensor, variance: Tensor) -> None:
    """InstanceNorm has moved its statistics towards their mean over this rank's samples."""
    count = samples if current_share().weight > 0 else 0
    sums = count * torch.cat([mean.new_ones(1), mean, variance]).double()
    total, means, variances = _Sum.apply(sums, peers).split([1, len(mean), len(mean)])
    for buffer, joined in (mean, means), (variance, variances):
        buffer.copy_(torch.where(total > 0, joined / total, buffer))


class _Sum(torch.autograd.Function):
    """A sum over ranks. Its gradient is the same sum, so it can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: Groups) -> Tensor:
        ctx.peers = peers
        total = tensor.clone(memory_format=torch.contiguous_format)
        for group in peers.groups:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.peers), None


def _normalise(
    peers: Groups,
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
    is_real = current_share().weight > 0
    count, mean, variance = _joined_moments(values if is_real else values[:0], peers)
    if not is_real:  # A derivative of the repeats, as in a gradient penalty, must stay here.
        mean, variance = (each.detach() + 0 * each for each in (mean, variance))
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


def _joined_moments(values: Tensor, peers: Groups) -> tuple[int, Tensor, Tensor]:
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
