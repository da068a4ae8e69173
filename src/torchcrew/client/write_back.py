"""Give the caller's own objects the changes that rank 0 has made to its copies of them."""

import sys
from typing import Any

from torchcrew.errors import UsageError
from torchcrew.protocol.calls import Change


def apply_changes(changes: list[Change]) -> None:
    """Tensors arrive on the CPU, and go where the caller has them."""
    for owner, kind, name, value in changes:
        if kind == "script":
            _load_global(owner, value)
        elif kind == "removed":
            delattr(owner, name)
        elif kind == "tensor":
            _fill(owner, value)
        elif kind.endswith("buffer"):
            old: Any = getattr(owner, name, None)
            if _is_like(old, value):
                old.detach().copy_(value)
            else:
                owner.register_buffer(name, _beside(old, value), persistent=kind == "buffer")
        elif kind == "attribute":
            like = owner if name == "grad" else getattr(owner, name, None)
            setattr(owner, name, _beside(like, value))
        else:
            setattr(owner, name, value)
    for owner, _, name, _ in changes:
        if name == "state" and isinstance(owner, _torch_class("optim", "Optimizer")):
            owner.load_state_dict(owner.state_dict())  # It moves the state to the parameters.


def _load_global(name: str, state: Any) -> None:
    owner = vars(sys.modules["__main__"])[name]
    try:
        owner.load_state_dict(state)
    except (RuntimeError, ValueError) as error:  # Raising now would lose the call's result.
        _refuse_use(
            owner,
            f"the script's {name} is out of date, since a @parallelize function has rebuilt parts "
            f"of it, which cannot come back ({' '.join(str(error).split()):.300})",
        )


def _refuse_use(owner: Any, cause: str) -> None:
    """Have a model or an optimizer raise when it is run or saved, until it loads a state."""

    def refuse(*_: object) -> None:
        raise UsageError(cause, "pass it to the function as an argument")

    def accept(*_: object) -> None:
        for hook in hooks:
            hook.remove()

    hooks = [owner.register_state_dict_pre_hook(refuse)]
    if isinstance(owner, _torch_class("optim", "Optimizer")):
        hooks.append(owner.register_step_pre_hook(refuse))
    else:
        hooks += [layer.register_forward_pre_hook(refuse) for layer in owner.modules()]
    owner.register_load_state_dict_post_hook(accept)


def _fill(tensor: Any, value: Any) -> None:
    if hasattr(tensor, "materialize"):  # A lazy layer's, which had no shape yet.
        tensor.materialize(value.shape, dtype=value.dtype)
    if _is_like(tensor, value):
        tensor.detach().copy_(value)
    else:
        tensor.grad, tensor.data = None, value.to(tensor.device)


def _is_like(old: Any, value: Any) -> bool:
    if not isinstance(old, _torch_class("", "Tensor")) or hasattr(old, "materialize"):
        return False
    return (old.shape, old.dtype, old.is_meta) == (value.shape, value.dtype, value.is_meta)


def _beside(old: Any, value: Any) -> Any:
    tensor = _torch_class("", "Tensor")
    is_movable = isinstance(old, tensor) and type(value) is tensor and not old.is_meta
    return value.to(old.device) if is_movable else value


def _torch_class(module: str, name: str) -> Any:
    """Until the caller has imported torch, there is no instance."""
    return getattr(sys.modules.get(f"torch.{module}".rstrip(".")), name, ())
