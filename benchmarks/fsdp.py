"""A training step under `wrap_model(strategy="fsdp")`, against hand-written `fully_shard`.

Two CPU ranks train two copies of a transformer with AdamW. The peer calls `fully_shard` on each
layer and then on the root, as torch's tutorial does. The copies take steps in turn, and the
medians on rank 0 are compared. The narrow model does little arithmetic, so overheads show most.
On several hosts, `wrap_model` also makes two small Gloo collectives for each block.
"""

import contextlib
import copy
import statistics
import sys
from time import perf_counter

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchcrew as tc
from benchmarks.ddp import as_without_wrap_model

VOCABULARY = 512


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).flatten(0, 1).log_softmax(1)


def _by_hand(model: Transformer) -> nn.Module:
    mesh = init_device_mesh("cpu", (tc.get_world_size(),))
    for unit in [*model.layers, model]:
        fully_shard(unit, mesh=mesh)
    return model


def _median_steps(width: int, rounds: int) -> list[float]:
    tc.seed_everything(0)
    net = Transformer(width)
    models = [_by_hand(copy.deepcopy(net)), tc.wrap_model(net, strategy="fsdp")]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    torch.manual_seed(tc.get_rank())
    tokens = torch.randint(VOCABULARY, (8, 32))
    samples: list[list[float]] = [[], []]
    for number in range(rounds + 2):
        for side in (0, 1) if number % 2 else (1, 0):
            with contextlib.nullcontext() if side else as_without_wrap_model():
                tc.barrier()
                start = perf_counter()
                optimizers[side].zero_grad()
                nn.functional.nll_loss(models[side](tokens), tokens.flatten()).backward()
                optimizers[side].step()
                samples[side].append(perf_counter() - start)
    return [statistics.median(seconds[2:]) for seconds in samples]


def measure(quick: bool = False) -> str:
    lines = ["| width | `fully_shard` | `wrap_model` | speed |", "|---|---|---|---|"]
    for width, rounds in (64, 150), (256, 60):
        run = tc.parallelize(2, backend="gloo")(_median_steps)
        peer, ours = run(width, 2 if quick else rounds)
        lines.append(
            f"| {width} | {peer * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {peer / ours:.2f}x |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(measure(quick="--quick" in sys.argv))
