"""Small models and data, in double precision so that world sizes agree to many digits."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcrew as tc


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return x + torch.tanh(self.norm(self.linear(x)))


class Net(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.stem = nn.Linear(5, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def make_net(seed=0, width=7):
    torch.manual_seed(seed)
    return Net(width).double()


def make_data(size, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 5, generator=generator, dtype=torch.float64)
    return TensorDataset(x, x[:, :3].argmax(1))


def make_loader(size, global_batch=12, **options):
    batch_size = global_batch // tc.get_world_size()
    return tc.shard(DataLoader(make_data(size), batch_size=batch_size, **options), seed=3)


def train_step(model, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def error_of(function, *args, **kwargs):
    """The text of the torchcrew error that the call raises, for use inside a rank."""
    try:
        function(*args, **kwargs)
    except tc.TorchcrewError as error:
        return str(error)
    raise AssertionError("it raised nothing")
