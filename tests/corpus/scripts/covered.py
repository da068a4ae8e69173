"""Measures its own coverage, and that of an import, and ends with a status of its own."""

import os
import sys

import coverage

rank = os.environ["RANK"]
meter = coverage.Coverage(data_file=None, include=["*/covered.py", "*/torch/nn/modules/linear.py"])
meter.start()
import torch

print(torch.nn.Linear(2, 3)(torch.ones(2)).shape)
meter.stop()
with open(f"report{rank}.txt", "w") as file:
    meter.report(file=file)
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(int(rank == "1" and "fail" in sys.argv))
