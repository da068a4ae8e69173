"""Find the parts of a model that FSDP should gather one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from torchcrew.errors import UsageError
from torchcrew.models.wrapped import unwrap

Layers = type[nn.Module] | str | Iterable[type[nn.Module] | str]


def find_blocks(model: nn.Module, shard_layers: Layers | None) -> list[nn.Module]:
    """The blocks, inner ones first. What lies in none of them is gathered with the root."""
    places = _places(model)
    if shard_layers is None:
        return list(dict.fromkeys(_repeated(model, places)))
    single = isinstance(shard_layers, type | str) or not isinstance(shard_layers, Iterable)
    wanted = [shard_layers] if single else list(shard_layers)  # type: ignore[arg-type]
    candidates = [module for module in _inner_first(model) if _is_callable(module)]
    for layer in wanted:
        if not any(_matches(module, layer) for module in candidates):
            present = sorted({type(module).__name__ for module in candidates})
            raise UsageError(
                f"shard_layers names {layer!r}, but the model has no such layer. Name classes "
                f"among {', '.join(present)}, or leave shard_layers out"
            )
    return [
        module
        for module in dict.fromkeys(candidates)
        if module is not model
        and any(_matches(module, layer) for layer in wanted)
        and _stands_alone(module, places)
    ]


def _repeated(module: nn.Module, places: dict[nn.Module | int, set[str]]) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences that have a sibling of their class."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(unwrap(child)) for child in module.children())
    for child in module.children():
        repeats = is_list and kinds[type(unwrap(child))] > 1
        if repeats and _is_callable(child) and _stands_alone(child, places):
            yield child
        else:
            yield from _repeated(child, places)


def _places(model: nn.Module) -> dict[nn.Module | int, set[str]]:
    """Every path that leads to each module, and to each parameter by its id."""
    places: dict[nn.Module | int, set[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        places.setdefault(module, set()).add(path)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        places.setdefault(id(parameter), set()).add(path)
    return places


def _stands_alone(block: nn.Module, places: dict[nn.Module | int, set[str]]) -> bool:
    """Whether it has parameters, none of them tied to one outside: FSDP would untie those."""
    prefixes = tuple(f"{path}." for path in places[block])
    paths = [path for parameter in block.parameters() for path in places[id(parameter)]]
    return bool(paths) and all(path.startswith(prefixes) for path in paths)


def _is_callable(module: nn.Module) -> bool:
    # FSDP gathers a block when it is called, and a mere container never is.
    return type(module).forward is not nn.Module.forward


def _matches(module: nn.Module, layer: object) -> bool:
    return any(layer in (kind, kind.__name__) for kind in type(module).__mro__)


def _inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _inner_first(child)
    yield module
