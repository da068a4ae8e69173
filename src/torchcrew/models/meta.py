"""Give memory to a model that was built on the meta device, and see that all of it is filled."""

from typing import Any

import torch
from torch import Tensor, nn

from torchcrew.errors import UsageError
from torchcrew.models.places import Place, all_places_in
from torchcrew.models.wrapped import is_dtensor, unwrap
from torchcrew.runtime.collectives import all_gather
from torchcrew.torch_private.autograd import untraced


def meta_names(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if tensor.is_meta]


def allocate(place: Place, device: torch.device | str) -> None:
    """Replace a meta tensor by one that can be told from any that was filled."""
    if place.get().is_meta:
        values = torch.empty_like(place.get(), device=device)
        _bytes_of(values).fill_(_blank_byte(values))
        place.refill(values)


class Unfilled:
    """A model's `to_empty`, which keeps ties and real values, and a check at its first call."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.handle = unwrap(model).register_forward_pre_hook(self.check, prepend=True)
        vars(model)["to_empty"] = self.to_empty

    def to_empty(self, *, device: torch.device | str | None, recurse: bool = True) -> nn.Module:
        for place in all_places_in(unwrap(self.model)):
            if recurse or "." not in place.name:
                allocate(place, device or "meta")
                if not is_dtensor(tensor := place.get()):
                    tensor.data = tensor.data.to(device)
        return self.model

    @untraced
    def check(self, model: nn.Module, args: Any) -> None:
        places = all_places_in(model)
        if any(place.get().is_meta for place in places if is_dtensor(place.get())):
            raise UsageError(
                "The model is still on the meta device. Call "
                "model.to_empty(device=torchcrew.get_device()), and then initialise or restore it"
            )
        names = [place.name for place in places if _is_blank(place.get())]
        if any(is_dtensor(place.get()) for place in places):  # A rank's shard may be empty.
            names = list(dict.fromkeys(name for each in all_gather(names) for name in each))
        if names:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            raise UsageError(
                "The model was built on the meta device, and nothing has filled "
                f"{', '.join(names[:8])}{more}. Initialise or load them after to_empty(). A buffer "
                "with persistent=False is in no checkpoint: compute it again, or build the model "
                "on the meta device on every rank but 0"
            )
        self.handle.remove()
        vars(self.model).pop("to_empty", None)


def _blank_byte(tensor: Tensor) -> int:
    # Floats become a NaN that no computation gives. The same bytes would make integers -1.
    return 0xFF if tensor.is_floating_point() or tensor.is_complex() else 0xA5


def _bytes_of(tensor: Any) -> Tensor:
    """This rank's memory of the tensor, with a row for each element."""
    local: Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    in_memory_order = local.permute(sorted(range(local.dim()), key=local.stride, reverse=True))
    return in_memory_order.reshape(-1, 1).view(torch.uint8)


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.layout != torch.strided:
        return False
    blank = (_bytes_of(tensor) == _blank_byte(tensor)).all(1)
    return bool(blank.any() if tensor.is_floating_point() else blank.numel() and blank.all())
