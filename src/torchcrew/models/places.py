"""Where a model keeps each of its tensors, so that one can be replaced without breaking a tie."""

from collections.abc import Iterable

from torch import Tensor, nn

from torchcrew.torch_private.sharding import accumulation_hooks, gradient_hooks


class Place:
    """The attributes that hold one parameter or buffer. A tied weight has several."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.holders: list[tuple[nn.Module, str]] = []

    def get(self) -> Tensor:
        tensor: Tensor = getattr(*self.holders[0])
        return tensor

    def put(self, tensor: Tensor | None) -> None:
        for module, attribute in self.holders:
            setattr(module, attribute, tensor)

    def refill(self, values: Tensor) -> None:
        """Put in a tensor that is like the present one, but made of `values`."""
        old = self.get()
        if isinstance(old, nn.Parameter):
            values = nn.Parameter(values, old.requires_grad)
        self.put(inherit(values, old))


def places_in(model: nn.Module, *, buffers: bool = False) -> list[Place]:
    """Those of the parameters, or else of the buffers."""
    found: dict[int, Place] = {}
    for prefix, module in model.named_modules():
        members = module.named_buffers if buffers else module.named_parameters
        named: Iterable[tuple[str, Tensor]] = members(prefix, False, False)
        for name, tensor in named:
            place = found.setdefault(id(tensor), Place(name))
            place.holders.append((module, name.rpartition(".")[2]))
    return list(found.values())


def all_places_in(model: nn.Module) -> list[Place]:
    return [*places_in(model), *places_in(model, buffers=True)]


def inherit(new: Tensor, old: Tensor) -> Tensor:
    """Give `new` the attributes and hooks that a script has put on `old`."""
    copy_attributes(new, old)
    for hook in gradient_hooks(old) if new.requires_grad else ():
        new.register_hook(hook)
    for hook in accumulation_hooks(old) if new.requires_grad else ():
        new.register_post_accumulate_grad_hook(hook)
    return new


def copy_attributes(new: Tensor, old: Tensor) -> None:
    vars(new).update(vars(old) | vars(new))
