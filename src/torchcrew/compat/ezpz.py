"""ezpz's names: `from torchcrew.compat import ezpz`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from torchcrew.metrics import history
from torchcrew.metrics.formats import PAGE
from torchcrew.metrics.storage import Directory
from torchcrew.models import wrap
from torchcrew.runtime.collectives import barrier
from torchcrew.runtime.devices import get_device as get_torch_device
from torchcrew.runtime.devices import synchronize
from torchcrew.runtime.identity import get_local_rank, get_rank, get_world_size, is_main
from torchcrew.runtime.lifecycle import cleanup, setup
from torchcrew.runtime.seeds import seed_everything

__all__ = [
    "History",
    "barrier",
    "cleanup",
    "get_local_rank",
    "get_rank",
    "get_torch_device",
    "get_world_size",
    "setup_torch",
    "synchronize",
    "wrap_model",
]

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def setup_torch(seed: int | None = None) -> int:
    """Join the other ranks and return this one's number. As in ezpz, each gets its own seed."""
    rank = setup()
    if seed is not None:
        seed_everything(seed, per_rank=True)
    return rank


def wrap_model(model: nn.Module, use_fsdp: bool = False, **options: Any) -> nn.Module:
    """Wrap a model for DDP or FSDP. `options`, such as `dtype`, go to `torchcrew.wrap_model`."""
    if (dtype := options.get("dtype")) in _DTYPES:
        options["dtype"] = _DTYPES[dtype]
    return wrap.wrap_model(model, strategy="fsdp" if use_fsdp else "ddp", **options)


class History(history.History):
    """A `torchcrew.History` that merges the ranks' metrics at every update."""

    def update(  # type: ignore[override]
        self, metrics: Mapping[str, Any], *, step: int | None = None, weight: Any = 1.0
    ) -> str:
        """Log and flush, on every rank. Returns the means across ranks as one line."""
        super().update(metrics, step=step, weight=weight)
        return str(self.flush())

    def finalize(self) -> Path | None:
        """Write the report. It waits for no rank, since ezpz scripts call it on rank 0 alone.

        Returns the report's path on rank 0, if there is a directory and something was logged.
        """
        directory = self._store.path if isinstance(self._store, Directory) else None
        if not is_main() or (directory and self._attempt is None):
            return None
        self._finish()
        return directory and directory / PAGE
