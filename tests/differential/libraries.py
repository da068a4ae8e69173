"""The few calls in which a script for one process differs from one for torchcrew."""

import contextlib
import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import torchcrew as tc


class Plain:
    """One process that trains without torchcrew, and is never interrupted."""

    rank, ranks, until = 0, 1, None

    def __init__(self, c):
        self._c = c

    def wrap_model(self, model):
        return model

    def shard(self, loader):
        return _PlainLoader(loader, self._c)

    def no_sync(self, model):
        return contextlib.nullcontext()

    def all_gather(self, value):
        return [value]

    def clip_grad_norm(self, model, limit):
        return nn.utils.clip_grad_norm_(model.parameters(), limit)

    def full_state_dict(self, model):
        return {name: value.clone() for name, value in model.state_dict().items()}

    def load_state_dict(self, model, state):
        model.load_state_dict(state)

    def restore(self, **state):
        return 0

    def save(self, step):
        pass


class _PlainLoader:
    def __init__(self, loader, c):
        self._loader = loader
        # A random order is torchcrew's own choice, so it is asked for that, on one rank.
        is_random = isinstance(
            loader.sampler,
            torch.utils.data.RandomSampler | torch.utils.data.WeightedRandomSampler,
        )
        sharded = tc.shard(loader, seed=c.seed) if is_random else None
        self._drawn = [list(sharded) for _ in range(c.passes)] if is_random else None
        if is_random and c.order == "shuffle":
            for batches in self._drawn:
                ids = torch.cat([batch["id"] for batch in batches]).tolist()
                assert len(set(ids)) == len(ids) == sum(map(len, loader.batch_sampler)), ids

    def __iter__(self):
        return iter(self._drawn.pop(0) if self._drawn else self._loader)

    def epochs(self, count):
        for epoch in range(count):
            if hasattr(self._loader.sampler, "set_epoch"):
                self._loader.sampler.set_epoch(epoch)
            yield epoch

    def gather(self, values):
        return values


class Crew:
    """One rank of a leg."""

    def __init__(self, c, leg, folder):
        self._c, self._strategy, self._folder = c, leg.strategy, folder
        self.rank, self.ranks, self.until = tc.get_rank(), leg.ranks, leg.until

    def __getattr__(self, name):
        return getattr(tc, name)

    def wrap_model(self, model):
        strategy = self._strategy.partition("_")[0]
        options = {
            "ddp_by_group": {"shared_memory": False},
            "ddp_small_buckets": {"bucket_cap_mb": 0.0002},
            "ddp_bucket_views": {"shared_memory": False, "gradient_as_bucket_view": True},
            "fsdp_by_layer": {"shard_layers": [nn.Linear]},
            "fsdp_kept_gathered": {"reshard_after_forward": False},
        }.get(self._strategy, {})
        if strategy == "ddp" and self._c.branch != "none":
            options["find_unused_parameters"] = True
        if strategy == "hsdp" and self.ranks > 1:
            options["mesh"] = _mesh_of_hosts(self.ranks)
        return tc.wrap_model(model, strategy=strategy, **options)

    def shard(self, loader):
        return tc.shard(loader, seed=self._c.seed)

    def restore(self, **state):
        self._checkpointer = tc.Checkpointer(self._folder, **state)
        return self._checkpointer.restore()

    def save(self, step):
        self._checkpointer.save(step)


@functools.cache
def _mesh_of_hosts(ranks):
    shape = (2, 2) if ranks == 4 else (ranks, 1)
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
