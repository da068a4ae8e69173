"""A batch from a worker is what a plain loader gives, however its tensors have travelled."""

import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

import torchcrew as tc


@dataclasses.dataclass
class Batch:
    fields: dict
    names: list


def collate(numbers):
    tokens = torch.tensor(numbers)[:, None] * 10 + torch.arange(6)
    fields = {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "turned": tokens.to(torch.bfloat16).t(),
        "mask": tokens % 3 == 0,
        "sparse": (tokens % 2).to_sparse(),
        "learnt": tokens.double().requires_grad_(),
        "empty": torch.empty(0, 3),
        "image": torch.full((100, 100), float(numbers[0])),
    }
    return Batch(fields, list(map(str, numbers)))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_small_tensors_come_by_value_with_their_layout_and_their_shared_views():
    loader = DataLoader(range(7), 3, collate_fn=collate, num_workers=1)
    for ours, plain in zip(tc.shard(loader), loader, strict=True):
        assert type(ours) is Batch and ours.names == plain.names
        fields = {name: tensor.cpu() for name, tensor in ours.fields.items()}
        torch.testing.assert_close(fields, plain.fields, rtol=0, atol=0)
        if tc.get_device().type == "cpu":
            assert fields["turned"].stride() == (1, 6) and fields["learnt"].requires_grad
            assert fields["image"].is_shared() and not fields["mask"].is_shared()
            fields["inputs"][0, 1] = -1
            assert fields["targets"][0, 0] == -1
