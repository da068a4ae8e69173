"""A composition's model, in plain torch. It gives logits for each position of a sequence."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES, FEATURES, WIDTH = 5, 3, 6


class Block(nn.Module):
    def __init__(self, kind, stashes):
        super().__init__()
        self.kind, self.stashes, self.stash = kind, stashes, None
        self.linear = nn.Linear(WIDTH, WIDTH)
        if kind == "batchnorm":
            self.norm = nn.BatchNorm1d(WIDTH)
        if kind == "transformer":
            self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        if self.kind == "transformer":
            queries, keys, values = self.qkv(self.norm(x)).chunk(3, -1)
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
            x = x + (queries @ keys.mT).masked_fill(future, -torch.inf).softmax(-1) @ values
        hidden = self.linear(x)
        if self.kind == "batchnorm":
            hidden = self.norm(hidden.mT).mT
        if self.stashes:
            self.stash = hidden.sin().square().mean()
        return x + hidden.tanh()


@dataclass
class Fields:
    logits: torch.Tensor
    other: torch.Tensor | None


class Attributes:
    def __init__(self, logits, other):
        self.logits, self.other = logits, other


# How forward packs its results, and how the script finds the logits again.
OUTPUTS = {
    "tensor": (lambda logits, other: logits, lambda output: output),
    "tuple": (lambda logits, other: (other, [logits]), lambda output: output[1][0]),
    "dict": (lambda logits, other: {"logits": logits, "other": other}, lambda out: out["logits"]),
    "dataclass": (Fields, lambda output: output.logits),
    "object": (Attributes, lambda output: output.logits),
}


class Network(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.branch, self.output, self.checkpointing = c.branch, c.output, c.checkpointing
        is_dense = c.inputs == "features"
        self.stem = nn.Linear(FEATURES, WIDTH) if is_dense else nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.Sequential(*(Block(c.blocks, c.extra == "stashed") for _ in range(2)))
        if c.branch == "experts":
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        elif c.branch != "none":
            self.side = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        if c.inputs == "tied":
            self.head.weight = self.stem.weight

    def forward(self, x, route):
        hidden = self._encode(self.stem(x))
        if self.branch == "experts":
            for number, expert in enumerate(self.experts):
                hidden = _on_rows(expert, hidden, route % 3 == number)
        if self.branch == "rare":
            hidden = _on_rows(self.side, hidden, route == 0)
        other = self.side(hidden) if self.branch == "unused_output" else None
        return OUTPUTS[self.output][0](self.head(hidden), other)

    def predict(self, x, route):
        return self.forward(x, route)

    def stashed(self):
        return sum(block.stash for block in self.blocks)

    def _encode(self, hidden):
        if self.checkpointing == "none" or not torch.is_grad_enabled():
            return self.blocks(hidden)
        is_reentrant = self.checkpointing == "reentrant"
        if is_reentrant and not hidden.requires_grad:
            hidden.requires_grad_()
        for part in [self.blocks] if self.checkpointing == "all_blocks" else self.blocks:
            hidden = checkpoint(part, hidden, use_reentrant=is_reentrant)
        return hidden


def _on_rows(layer, hidden, chosen):
    if not chosen.any():
        return hidden
    rows = chosen.nonzero()[:, 0]
    return hidden.index_add(0, rows, layer(hidden[rows]).tanh())


def part_of(model, name):
    return model.blocks[0] if name == "block" else getattr(model, name)
