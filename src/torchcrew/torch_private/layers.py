"""What torch's modules keep to themselves. This module imports torch."""

import sys
from collections.abc import Collection
from typing import Any

from torch import nn

from torchcrew.torch_private.features import Feature, available

# Where each wrapper class lives, and the child under which it keeps the model.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the model inside `module`, if that is one of torch's wrappers."""
    for home, name, child in _WRAPPERS:
        # These packages take seconds to import, and until they are imported there is no instance.
        if isinstance(module, getattr(sys.modules.get(home), name, ())):
            return child if hasattr(module, child) else None
    return None


def batchnorm_layers(model: nn.Module) -> list[Any]:
    kinds: tuple[type, ...] = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    if available(Feature.BATCHNORM_BASE):
        kinds = (nn.modules.batchnorm._BatchNorm,)
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's own buffers that were registered with persistent=False."""
    return module._non_persistent_buffers_set if available(Feature.UNSAVED_BUFFERS) else ()


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The names of the parameters and buffers that the model asks DDP to leave alone."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def is_joining(model: nn.Module) -> bool:
    """Whether `model` has been given to `join()`, after which ranks may take unequal steps."""
    return bool(getattr(getattr(model, "_join_config", None), "enable", False))
