"""The training script of a composition. The plain process and every rank run this same one."""

import contextlib
import copy

import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from tests.differential.loaders import drawn_ahead, loader_of, samples_of
from tests.differential.losses import logits_of, losses_of
from tests.differential.networks import Network, part_of

# The usual eps would magnify the rounding of a gradient that is zero in theory.
_OPTIMIZERS = {
    "sgd": lambda groups: optim.SGD(groups, lr=0.03),
    "momentum": lambda groups: optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=0.01),
    "adamw": lambda groups: optim.AdamW(groups, lr=0.02, eps=1e-3, weight_decay=0.1),
    "rmsprop": lambda groups: optim.RMSprop(groups, lr=0.005, eps=1e-3, centered=True),
}
_SCHEDULERS = {
    "none": lambda optimizer: None,
    "each_step": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    "each_pass": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
}


class Script:
    """`run` returns what it has seen, by name: samples, evaluations, norms and weights."""

    def __init__(self, c, library, *, is_resumed=False):
        self.c, self.library, self.seen = c, library, {}
        # Only the first weights of rank 0 may matter.
        torch.manual_seed(c.seed + library.rank + 10 * is_resumed)
        network = Network(c)
        if c.frozen != "none":
            part_of(network, c.frozen).requires_grad_(False)
        self.model = library.wrap_model(network)
        self.optimizer = _OPTIMIZERS[c.optimizer](self._groups())
        self.scheduler = _SCHEDULERS[c.scheduler](self.optimizer)
        self.ema = None
        if c.ema == "copy":
            self.ema = copy.deepcopy(self.model).requires_grad_(False)
        if c.ema == "averaged_model":
            average = swa_utils.get_ema_multi_avg_fn(0.7)
            self.ema = swa_utils.AveragedModel(self.model, multi_avg_fn=average)
        self.loader = library.shard(loader_of(c, library.rank, library.ranks))
        names = "model", "optimizer", "scheduler", "ema", "loader"
        state = {name: vars(self)[name] for name in names if vars(self)[name] is not None}
        self.batches = library.restore(**state)

    def _groups(self):
        weights = list(self.model.parameters())
        if self.c.groups == "by_shape":
            vectors = {"params": [w for w in weights if w.dim() < 2], "weight_decay": 0, "lr": 0.01}
            return [{"params": [w for w in weights if w.dim() >= 2]}, vectors]
        return [w for w in weights if w.requires_grad or self.c.groups == "one"]

    def run(self):
        c = self.c
        for _ in self.loader.epochs(c.passes):
            for batch in drawn_ahead(c, self.loader):
                self.batches += 1
                self._see("samples", batch["id"])
                self._train(batch)
                for event in self._events_due():
                    getattr(self, f"_{event}")()
                if self.batches == self.library.until:
                    self._save()
                    return self.seen
            if c.scheduler == "each_pass" and self.batches >= c.accumulation:
                self.scheduler.step()
        if self.library.until:
            self._save()
            return self.seen
        self._see_state("weights", self.model)
        if self.ema is not None:
            self._see_state("average", self.ema)
        return self.seen

    def _train(self, batch):
        c, library = self.c, self.library
        is_last = self.batches % c.accumulation == 0
        waits = c.no_sync and not is_last
        with library.no_sync(self.model) if waits else contextlib.nullcontext():
            is_divided = c.accumulation > 1 and c.loss != "sum"  # Sums just add up.
            for loss in losses_of(c, self.model, batch, library):
                (loss / c.accumulation if is_divided else loss).backward()
        for block in self.model.blocks:
            block.stash = None  # A recomputation has made another, which cannot be copied.
        if not is_last:
            return
        match c.clipping:
            case "norm":
                self._see("norm", library.clip_grad_norm(self.model, 0.5))
            case "torch_norm":
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            case "value":
                nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=c.set_to_none)
        if c.scheduler == "each_step":
            self.scheduler.step()
        if c.ema == "averaged_model":
            self.ema.update_parameters(self.model)
        if c.ema == "copy":
            with torch.no_grad():
                for mean, weight in zip(
                    self.ema.parameters(), self.model.parameters(), strict=True
                ):
                    mean.lerp_(weight, 0.3)

    def _events_due(self):
        """One that changes the model waits for the optimizer's step."""
        for after, event in self.c.events:
            wait = -after % self.c.accumulation if event in ("freeze", "unfreeze", "reload") else 0
            if after + wait == self.batches:
                yield event

    def _evaluate(self):
        self._see("evaluation", self._outputs(self.model))
        if self.ema is not None:
            average = self.ema.module if self.c.ema == "averaged_model" else self.ema
            self._see("evaluation of the average", self._outputs(average))

    def _copy(self):
        self._see("evaluation of a copy", self._outputs(copy.deepcopy(self.model)))

    def _outputs(self, model):
        c = self.c
        loader = self.library.shard(DataLoader(samples_of(c, 1 + c.seed % 7, salt=1), 2))
        model.eval()
        with torch.no_grad():
            outputs = [loader.gather(logits_of(c, model, b["x"], b["route"])) for b in loader]
        model.train()
        return torch.cat(outputs)

    def _freeze(self):
        part_of(self.model, "stem" if self.c.seed % 2 else "block").requires_grad_(False)

    def _unfreeze(self):
        self.model.requires_grad_(True)
        held = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        new = [weight for weight in self.model.parameters() if id(weight) not in held]
        if new and self.scheduler is None:  # torch's schedulers take no new group.
            self.optimizer.add_param_group({"params": new, "lr": 0.01})

    def _reload(self):
        state = self.library.full_state_dict(self.model)
        state = {name: v * 0.9 if v.is_floating_point() else v for name, v in state.items()}
        self.library.load_state_dict(self.model, state if self.library.rank == 0 else None)

    def _save(self):
        self.library.save(self.batches)

    def _see(self, what, value):
        self.seen[f"{what} at batch {self.batches}"] = value.detach().clone()

    def _see_state(self, what, model):
        for name, value in self.library.full_state_dict(model).items():
            self.seen[f"{what}: {name}"] = value
