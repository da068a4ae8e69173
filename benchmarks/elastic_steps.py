"""Train with a constant global batch until a file `finish` appears, or else for STEPS steps."""

import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc

tc.setup()
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = TensorDataset(torch.randn(240, 8), torch.randn(240, 1))
model = tc.wrap_model(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = tc.shard(DataLoader(data, batch_size=12 // tc.get_world_size(), shuffle=True), seed=0)
checkpointer = tc.Checkpointer("checkpoints", model=model, optimizer=optimizer, loader=loader)
step, last = checkpointer.restore(), int(sys.argv[1]) if sys.argv[1:] else None


def batches():
    while True:
        yield from loader


if tc.is_main():
    print(f"resumed {step}")
for inputs, targets in batches():
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    step += 1
    checkpointer.autosave(step, every=20)
    if tc.is_main():
        print(f"step {step} of {tc.get_world_size()} ranks at {time.time()}")
    if step == last or tc.broadcast(os.path.exists("finish")):
        break
    time.sleep(0 if last else 0.05)
if tc.is_main():
    print(f"weights {step} {sum(each.abs().sum().item() for each in model.parameters())!r}")
