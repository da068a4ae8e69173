"""Which modules torch.compile has taken over."""

from typing import Any


def has_compiled_part(model: Any) -> bool:
    """False where torch marks such modules in another way."""
    return any(
        "_orig_mod" in dict(module.named_children()) or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )
