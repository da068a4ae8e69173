"""torchfoo's names: `from torchcrew.compat import torchfoo as tfoo`."""

import torch

from torchcrew.compat.torchfoo import dist, module
from torchcrew.runtime import seeds
from torchcrew.runtime.devices import get_device as current_device

__all__ = ["current_device", "dist", "module", "seed_everything"]


def seed_everything(seed: int, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. `deterministic` also asks for repeatable algorithms."""
    seeds.seed_everything(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
