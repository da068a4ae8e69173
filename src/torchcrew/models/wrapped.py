"""Calls that give the same result on plain, DDP, FSDP and compiled models."""

import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchcrew.errors import UsageError
from torchcrew.torch_private.layers import wrapped_child

_unsynced: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, in whichever order they were applied.

    FSDP shards a model in place, so there this is the sharded model, and calling it still
    needs every rank.
    """
    require_module(model, "unwrap")
    while child := wrapped_child(model):
        model = model.get_submodule(child)
    return model


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep gradients on their rank, to accumulate them over several batches.

    Run both forward and backward inside. The first backward pass outside reduces the sum.
    """
    require_module(model, "no_sync")
    with ExitStack() as stack:
        for module in modules_with_companions(model):
            if isinstance(module, nn.parallel.DistributedDataParallel):
                stack.enter_context(module.no_sync())
            elif is_sharded(module) and module not in _unsynced:
                _sync_shards(module, False)
                stack.callback(_sync_shards, module, True)
        yield


def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`. Returns the norm before.

    Under FSDP it is the norm of the whole gradient, and every rank must call this.
    """
    require_module(model, "clip_grad_norm")
    if not isinstance(max_norm, int | float | Tensor) or not max_norm > 0:
        raise UsageError(f"clip_grad_norm needs a max_norm above 0, such as 1.0, not {max_norm!r}")
    reshard(model)
    # With tensor parallelism the gradients lie on different meshes, which no operation mixes.
    by_layout = defaultdict(list)
    for parameter in model.parameters():
        grad: Any = parameter.grad
        if grad is not None:
            layout = (grad.device_mesh, grad.placements) if hasattr(grad, "placements") else None
            by_layout[layout].append(parameter)
    if not by_layout:
        return torch.tensor(0.0)
    norms = [_norm_of([p.grad for p in parameters]) for parameters in by_layout.values()]
    total: Tensor = torch.stack([norm.to(norms[0].device) for norm in norms]).norm()
    for parameters in by_layout.values():
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the whole state on the CPU, under the keys that the bare model loads strictly.

    Under FSDP every rank must call this, and every rank gets the whole state.
    """
    require_module(model, "full_state_dict")
    return gather_state(model, keep=True)


def gather_state(model: nn.Module, *, keep: bool) -> dict[str, Any]:
    """The whole state. A rank that does not `keep` it only helps, and gets an empty dict."""
    copies: dict[int, Tensor] = {}  # By identity, so that tied weights stay tied.
    state: dict[str, Any] = OrderedDict()  # As torch's are, by which a Checkpointer knows a copy.
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and id(value) not in copies:
            whole = whole_of(value)
            copies[id(value)] = whole.to("cpu", copy=True) if keep else torch.empty(0)
        state[bare_name(model, key)] = copies.get(id(value), value)
    return state if keep else {}


def bare_name(model: nn.Module, key: str) -> str:
    """`key` without the parts that wrappers added. A real child named "module" stays."""
    kept = []
    holder: object = model
    for part in key.split("."):
        if isinstance(holder, nn.Module) and part == wrapped_child(holder):
            holder = getattr(holder, part)
        else:
            kept.append(part)
            holder = getattr(unwrap(holder), part, None) if isinstance(holder, nn.Module) else None
    return ".".join(kept)


def reshard(model: nn.Module) -> None:
    """Make `parameters()` give the shards. A script's own FSDP may show gathered copies."""
    module: Any
    for module in filter(is_sharded, model.modules()):
        unit = unit_of(module)
        if unit is None or not (unit.depth or unit.shows_shards()):
            module.reshard()


def modules_with_companions(model: nn.Module) -> list[nn.Module]:
    """The model's modules, and those outside it in which FSDP keeps weights of other types."""
    shardings = dict.fromkeys(unit.sharding for unit in map(unit_of, model.modules()) if unit)
    return [*model.modules(), *(unit.module for each in shardings for unit in each.companions)]


def unit_of(module: nn.Module) -> Any:
    """The unit that gathers the module's weights, if wrap_model has sharded them."""
    return vars(module).get("torchcrew_unit")


def is_sharded(module: nn.Module) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_dtensor(value: object) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def whole_of(tensor: Any) -> Tensor:
    """The tensor, detached. For a sharded one, every rank must call this."""
    whole: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()
    return whole


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of `whole`, if `like` is sharded. Every rank must hold the same `whole`."""
    if is_dtensor(whole) or not is_dtensor(like):
        return whole
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    alone = {} if torch.__version__ < "2.7" else {"src_data_rank": None}
    shard: Tensor = distribute(whole.detach(), like.device_mesh, like.placements, **alone).clone()
    return shard


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{caller} takes a torch.nn.Module, not a {type(model).__name__}")


def _is_instance(value: object, home: str, name: str) -> bool:
    # These packages take seconds to import, and until they are imported there is no instance.
    return isinstance(value, getattr(sys.modules.get(home), name, ()))


def _norm_of(gradients: list[Any]) -> Tensor:
    """The whole norm of gradients that are all laid out alike."""
    first = gradients[0]
    if not is_dtensor(first) or any(placement.is_partial() for placement in first.placements):
        return whole_of(nn.utils.get_total_norm(gradients))
    # On a mesh of two dimensions, DTensor's own norm takes the same collectives and warns of them.
    local = nn.utils.get_total_norm([gradient.to_local() for gradient in gradients])
    square = local.to(torch.promote_types(local.dtype, torch.float32)).square()
    for dimension, placement in enumerate(first.placements):
        if not placement.is_replicate():
            dist.all_reduce(square, group=first.device_mesh.get_group(dimension))
    return square.sqrt().to(local.dtype)


def _sync_shards(module: Any, enabled: bool) -> None:
    module.set_requires_gradient_sync(enabled, recurse=False)
    (_unsynced.discard if enabled else _unsynced.add)(module)
