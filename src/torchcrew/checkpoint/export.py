"""Exporting a model's weights as one plain file."""

import secrets
from pathlib import Path
from typing import Any

import torch

from torchcrew.checkpoint.capture import State, models_in
from torchcrew.checkpoint.directory import sync
from torchcrew.checkpoint.failures import CheckpointError, run_on_all_ranks, some
from torchcrew.errors import UsageError
from torchcrew.models.wrapped import gather_state
from torchcrew.runtime.identity import is_main


def export_weights(state: State, path: Path) -> None:
    if path.suffix not in (".pt", ".pth", ".safetensors"):
        raise UsageError(f"export cannot tell the format of {path}: end it in .pt or .safetensors")
    models = models_in(state)
    if len(models) != 1 and "model" not in models:
        raise UsageError(
            f"export writes one model, and this Checkpointer has {some(models) or 'none'}. "
            "Pass the one to export as model=..."
        )
    weights = gather_state(models.get("model", next(iter(models.values()))), keep=is_main())
    run_on_all_ranks(
        f"Could not export {path}", lambda: _write(weights, path) if is_main() else None
    )


def _write(weights: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        if path.suffix == ".safetensors":
            _write_safetensors(weights, draft)
        else:
            with draft.open("wb") as file:
                torch.save(weights, file)
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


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
