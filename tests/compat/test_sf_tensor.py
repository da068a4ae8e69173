import contextlib
import io

import torch

from tests.runtime.bare import by_hand, in_processes
from torchcrew.compat import sf_tensor as sft


def script():
    assert sft.initialize_distributed_training() is None
    device = sft.get_device()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    model(torch.full((1, 1), 2.0 * torch.distributed.get_rank(), device=device)).sum().backward()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        sft.log(f"gradient {model.module.weight.grad.item()} on {device}")
    return output.getvalue()


def test_a_torchrun_script_trains_and_logs_once():
    assert in_processes(by_hand(2), script) == ["gradient 1.0 on cpu\n", ""]
