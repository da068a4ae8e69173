"""The accelerators that this process has used, found without starting any."""

import sys
from contextlib import suppress
from typing import Any


def used_devices() -> list[str]:
    """Names such as "cuda:1". There are none if torch has not been imported."""
    torch: Any = sys.modules.get("torch")
    with suppress(AttributeError, RuntimeError):
        for kind in ("cuda", "xpu"):
            module = getattr(torch, kind)
            if module.is_initialized():
                # Reserved memory would miss a CUDA allocator that does not cache.
                exact = getattr(torch._C, f"_{kind}_hasPrimaryContext", None)
                used = exact or module.memory_reserved
                return [f"{kind}:{index}" for index in range(module.device_count()) if used(index)]
        # MPS has no is_initialized. The accelerator interface answers 0 until it has been used.
        if torch.backends.mps.is_built() and torch.accelerator.memory_reserved():
            return ["mps"]
    return []
