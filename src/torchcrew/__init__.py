"""Take a PyTorch training script from one process to many.

Names resolve on first use, so importing the package loads no torch.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False  # Importing it from typing would triple the import time.
if TYPE_CHECKING:
    from torchcrew.checkpoint.checkpointer import Checkpointer
    from torchcrew.client.jobs.job import Job, job_load
    from torchcrew.client.jobs.serve import serve
    from torchcrew.client.parallelize import parallelize
    from torchcrew.client.run import RunResult
    from torchcrew.data.loader import shard
    from torchcrew.errors import RunFailed, TorchcrewError
    from torchcrew.metrics.history import History
    from torchcrew.models import modules
    from torchcrew.models.ddp.config import (
        BucketConfig,
        BucketInfo,
        GradientSyncStats,
        OverlapConfig,
    )
    from torchcrew.models.ddp.parallel import DistributedDataParallel
    from torchcrew.models.loading import load_state_dict
    from torchcrew.models.wrap import wrap_model
    from torchcrew.models.wrapped import clip_grad_norm, full_state_dict, no_sync, unwrap
    from torchcrew.runtime.collectives import all_gather, all_reduce, barrier, broadcast
    from torchcrew.runtime.devices import get_device, synchronize
    from torchcrew.runtime.identity import (
        get_local_rank,
        get_local_world_size,
        get_node_rank,
        get_rank,
        get_world_size,
        is_distributed,
        is_main,
    )
    from torchcrew.runtime.lifecycle import cleanup, setup
    from torchcrew.runtime.preemption import should_stop
    from torchcrew.runtime.rank_zero import log, rank_zero_first, rank_zero_only
    from torchcrew.runtime.seeds import seed_everything

_HOMES = {
    "client.jobs.job": "Job job_load",
    "client.parallelize": "parallelize",
    "client.run": "RunResult",
    "client.jobs.serve": "serve",
    "errors": "RunFailed TorchcrewError",
    "metrics.history": "History",
    "checkpoint.checkpointer": "Checkpointer",
    "runtime.collectives": "all_gather all_reduce barrier broadcast",
    "data.loader": "shard",
    "models.ddp.config": "BucketConfig BucketInfo GradientSyncStats OverlapConfig",
    "models.ddp.parallel": "DistributedDataParallel",
    "runtime.devices": "get_device synchronize",
    "runtime.identity": "get_local_rank get_local_world_size get_node_rank get_rank "
    "get_world_size is_distributed is_main",
    "runtime.preemption": "should_stop",
    "runtime.rank_zero": "log rank_zero_first rank_zero_only",
    "runtime.lifecycle": "cleanup setup",
    "runtime.seeds": "seed_everything",
    "models.loading": "load_state_dict",
    "models.wrap": "wrap_model",
    "models.wrapped": "clip_grad_norm full_state_dict no_sync unwrap",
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
    "load_state_dict",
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
            return import_module("torchcrew.models.modules")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"torchcrew.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'torchcrew' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
