"""Train a byte-level language model with FSDP, and with tensor parallelism by a flag.

    torchcrew launch -n 2 examples/transformer.py
    torchcrew launch -n 4 examples/transformer.py --tp 2

It reads the Python language reference that ships with Python, or any file given as --text.
"""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import trange

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/transformer"))
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--eval-every", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=16, help="for each copy of the model")
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
    parser.add_argument("--dtype", choices=["bfloat16"], help="compute precision")
    args = parser.parse_args()
    if args.tp < 1 or tc.get_world_size() % args.tp or args.heads % args.tp:
        parser.error(f"--tp {args.tp} must divide the number of ranks, and --heads")
    return args


def load_data(path, context):
    # The reference repeats itself, and a repeat would leak into the held-out set.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = path.read_bytes() if path else "\n\n".join(paragraphs).encode()
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    windows = tokens.unfold(0, context + 1, context)
    data = TensorDataset(windows[:, :-1], windows[:, 1:])
    return random_split(data, [0.98, 0.02], torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_size = width // heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.attention_norm(x)
        # The number of heads is left open: with tensor parallelism a rank holds only some.
        query, key, value = (
            layer(normed).unflatten(2, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, context, width, depth, heads):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


def split_layers(model, ranks):
    """Split each block over `ranks` neighbours. Returns the mesh of those that share the data."""
    shape = (tc.get_world_size() // ranks, ranks)
    mesh = init_device_mesh(tc.get_device().type, shape, mesh_dim_names=("dp", "tp"))
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {name: RowwiseParallel() for name in ("mix", "down")}
        parallelize_module(block, mesh["tp"], plan)
    return mesh["dp"]


def window_losses(model, inputs, targets):
    losses = nn.functional.cross_entropy(
        model(inputs).flatten(0, 1), targets.flatten(), reduction="none"
    )
    return losses.view_as(targets).mean(1)


@torch.no_grad()
def evaluate(model, loader):
    return torch.cat([loader.gather(window_losses(model, *batch)) for batch in loader]).mean()


@torch.no_grad()
def generate(model, prompt, context, length=120):
    """Every rank takes part, since none holds the whole model, and all draw the same bytes."""
    text, generator = list(prompt.encode()), torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([text[-context:]], device=tc.get_device()))[0, -1]
        text.append(
            torch.multinomial((logits.cpu() / 0.6).softmax(0), 1, generator=generator).item()
        )
    return bytes(text).decode(errors="replace")


def endless(loader):
    while True:
        yield from loader


def main():
    args = parse_args()
    tc.setup(seed=0)
    model = Transformer(args.context, args.width, args.depth, args.heads).to(tc.get_device())
    mesh = split_layers(model, args.tp) if args.tp > 1 else None
    model = tc.wrap_model(model, strategy="fsdp", mesh=mesh, dtype=args.dtype)
    # With tensor parallelism the weights lie on two meshes, which foreach kernels cannot mix.
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, foreach=False if mesh else None)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.steps)
    train_set, held_out = load_data(args.text, args.context)
    train = tc.shard(DataLoader(train_set, args.batch_size, shuffle=True))
    val = tc.shard(DataLoader(held_out, args.batch_size))
    history = tc.History(args.out, config=args)
    checkpoints = tc.Checkpointer(
        args.out / "checkpoints",
        model=model,
        optimizer=optimizer,
        schedule=schedule,
        loader=train,
        history=history,
    )

    done = checkpoints.restore()
    progress = trange(done + 1, args.steps + 1, disable=None if tc.is_main() else True)
    for step, (inputs, targets) in zip(progress, endless(train), strict=False):
        loss = window_losses(model, inputs, targets).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = tc.clip_grad_norm(model, 1.0)
        optimizer.step()
        schedule.step()
        tokens = targets.numel() / args.tp  # The ranks that split a layer see the same tokens.
        history.update({"train/loss": loss, "train/grad_norm": norm}, step=step, weight=tokens)
        checkpoints.autosave(step)
        if step % args.eval_every == 0 or step == args.steps:
            history.update({"val/loss": evaluate(model, val)}, step=step)
            means = history.flush()
            if tc.is_main():
                progress.write(str(means))

    tc.log(generate(model, "The ", args.context))
    checkpoints.export(args.out / "weights.safetensors")
    history.finalize()
    if tc.is_main():  # The weights are kept, and there is nothing left to resume.
        shutil.rmtree(args.out / "checkpoints", ignore_errors=True)


if __name__ == "__main__":
    main()
