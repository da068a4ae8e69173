"""Exporting a model's weights as one plain file."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchcrew.checkpoint.capture import State, models_in
from torchcrew.checkpoint.failures import CheckpointError, run_on_all_ranks, some
from torchcrew.errors import UsageError
from torchcrew.models.wrapped import bare_name, gather_state, unit_of, unwrap
from torchcrew.runtime.identity import is_main
from torchcrew.system.files import replacing, sync


def export_weights(state: State, path: Path, name: str | None = None) -> None:
    if path.suffix not in (".pt", ".pth", ".bin", ".safetensors"):
        raise UsageError(f"export cannot tell the format of {path}: end it in .pt or .safetensors")
    model = _choose(models_in(state), name)
    weights = gather_state(model, keep=is_main())

    def write() -> None:
        if is_main():
            _write(_for_hugging_face(unwrap(model), weights, path.name), path)

    run_on_all_ranks(f"Could not export {path}", write)


def _choose(models: dict[str, nn.Module], name: str | None) -> nn.Module:
    if name is None and len(models) == 1:
        (name,) = models
    absent = "" if name is None else f", not {name!r}"
    if (model := models.get("model" if name is None else name)) is None:
        raise UsageError(
            f"export writes one model, and this Checkpointer has {some(models) or 'none'}"
            f"{absent}. Pass the one to export to Checkpointer "
            "as model=..., or pick it with export(path, name=...)"
        )
    return model


def _for_hugging_face(model: Any, weights: dict[str, Any], file_name: str) -> dict[str, Any]:
    """A PEFT model's weights as `from_pretrained` expects them in a file of this name."""
    peft: Any = sys.modules.get("peft")
    if peft is None or not issubclass(type(model), peft.PeftModel):
        return weights
    if file_name in ("adapter_model.safetensors", "adapter_model.bin"):
        return dict(peft.get_peft_model_state_dict(model, weights, model.active_adapter))
    if file_name in ("model.safetensors", "pytorch_model.bin"):
        return gather_state(_on_cpu(model, weights).merge_and_unload(), keep=True)
    return weights


def _on_cpu(model: nn.Module, weights: dict[str, Any]) -> Any:
    """A plain copy of the model that is made of `weights`."""
    memo = {
        id(tensor): nn.Parameter(weights[bare_name(model, name)], requires_grad=False)
        for name, tensor in model.named_parameters()
    }
    if unit_of(model) is None:
        return copy.deepcopy(model, memo)
    from torchcrew.models.fsdp.setup import as_plain

    with as_plain(model):
        return copy.deepcopy(model, memo)


def _write(weights: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        if path.suffix == ".safetensors":
            _write_safetensors(weights, draft)
        else:
            with draft.open("wb") as file:
                torch.save(weights, file)
        sync(draft)
    sync(path.parent)


def _write_safetensors(weights: dict[str, Any], path: Path) -> None:
    from safetensors.torch import save_file

    if others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise CheckpointError(f"safetensors holds only tensors, unlike {some(others)}. Use .pt")
    # The format has no tied tensors, and a strict load wants every key.
    seen, apart = set(), {}
    for key, tensor in weights.items():
        apart[key] = (tensor.clone() if id(tensor) in seen else tensor).contiguous()
        seen.add(id(tensor))
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone.
    save_file(apart, path, metadata={"format": "pt"})
    path.chmod(mode)
