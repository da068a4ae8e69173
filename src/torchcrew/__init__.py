"""Take a PyTorch training script from one process to many.

Names resolve on first use, so importing the package loads no torch.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing it from typing would triple the import time.
if TYPE_CHECKING:
    from torchcrew.client.job import Job, job_load
    from torchcrew.client.parallelize import parallelize
    from torchcrew.client.run import RunResult
    from torchcrew.client.serve import serve
    from torchcrew.core.errors import RunFailed, TorchcrewError
    from torchcrew.metrics.history import History
    from torchcrew.train import modules
    from torchcrew.train.checkpoint import Checkpointer
    from torchcrew.train.collectives import all_gather, all_reduce, barrier, broadcast
    from torchcrew.train.data import shard
    from torchcrew.train.ddp import (
        BucketConfig,
        BucketInfo,
        DistributedDataParallel,
        GradientSyncStats,
        OverlapConfig,
    )
    from torchcrew.train.devices import get_device, synchronize
    from torchcrew.train.identity import (
        get_local_rank,
        get_local_world_size,
        get_node_rank,
        get_rank,
        get_world_size,
        is_distributed,
        is_main,
    )
    from torchcrew.train.preemption import should_stop
    from torchcrew.train.rank_zero import log, rank_zero_first, rank_zero_only
    from torchcrew.train.runtime import cleanup, setup
    from torchcrew.train.seeds import seed_everything
    from torchcrew.train.wrap import wrap_model
    from torchcrew.train.wrapped import clip_grad_norm, full_state_dict, no_sync, unwrap

_HOMES = {
    "client.job": "Job job_load",
    "client.parallelize": "parallelize",
    "client.run": "RunResult",
    "client.serve": "serve",
    "core.errors": "RunFailed TorchcrewError",
    "metrics.history": "History",
    "train.checkpoint": "Checkpointer",
    "train.collectives": "all_gather all_reduce barrier broadcast",
    "train.data": "shard",
    "train.ddp": "BucketConfig BucketInfo DistributedDataParallel GradientSyncStats OverlapConfig",
    "train.devices": "get_device synchronize",
    "train.identity": "get_local_rank get_local_world_size get_node_rank get_rank "
    "get_world_size is_distributed is_main",
    "train.preemption": "should_stop",
    "train.rank_zero": "log rank_zero_first rank_zero_only",
    "train.runtime": "cleanup setup",
    "train.seeds": "seed_everything",
    "train.wrap": "wrap_model",
    "train.wrapped": "clip_grad_norm full_state_dict no_sync unwrap",
}

__all__ = [
    "BucketConfig",
    "BucketInfo",
    "Checkpointer",
    "DistributedDataParallel",
    "GradientSyncStats",
    "History",
    "Job",
    "OverlapConfig",
    "RunFailed",
    "RunResult",
    "TorchcrewError",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cleanup",
    "clip_grad_norm",
    "full_state_dict",
    "get_device",
    "get_local_rank",
    "get_local_world_size",
    "get_node_rank",
    "get_rank",
    "get_world_size",
    "is_distributed",
    "is_main",
    "job_load",
    "log",
    "modules",
    "no_sync",
    "parallelize",
    "rank_zero_first",
    "rank_zero_only",
    "seed_everything",
    "serve",
    "setup",
    "shard",
    "should_stop",
    "synchronize",
    "unwrap",
    "wrap_model",
]

if not TYPE_CHECKING:  # Hidden, so that type checkers still flag a misspelt name.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "modules":
            return import_module("torchcrew.train.modules")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"torchcrew.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'torchcrew' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
