import gc

import psutil
import pytest
import torch
import torch.distributed as dist

import torchcrew as tc
from tests.support.ranks import on_ranks


def _use_groups():
    process, counts = psutil.Process(), []
    gc.freeze()  # So that each collection is quick.
    for number in range(1, 101):
        group = dist.new_group()
        options = {"process_group": group, "shared_memory": number % 2 == 0}
        wrap = tc.wrap_model if number % 4 < 2 else tc.DistributedDataParallel
        model = wrap(torch.nn.Linear(2, 2), **options)
        model(torch.ones(1, 2)).sum().backward()
        del model
        gc.collect()
        dist.destroy_process_group(group)
        if number in (20, 100):
            counts.append((process.num_fds(), process.num_threads()))
    return counts


@pytest.mark.linux
@pytest.mark.integration
def test_descriptors_and_threads_stay_flat_over_100_groups():
    for early, late in on_ranks(2, _use_groups):
        assert late == early
