"""What a failed save or restore says."""

import traceback

import pytest
import torch

import torchcrew as tc


def test_a_checkpoint_that_does_not_fit_says_so_once(tmp_path):
    tc.Checkpointer(tmp_path, model=torch.nn.Linear(8, 1)).save(1)
    with pytest.raises(tc.TorchcrewError) as caught:
        tc.Checkpointer(tmp_path, model=torch.nn.Linear(2, 2)).restore()
    assert "".join(traceback.format_exception(caught.value)).count("[1, 8] there") == 1
