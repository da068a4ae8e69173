"""Histories with something in them, and a run that an earlier release has stored."""

import io
import os
import signal
from pathlib import Path

import torch

import torchcrew as tc

FIXTURE = Path(__file__).parent / "fixtures" / "version1"


def log(history, *values, flush=True):
    for value in values:
        history.update({"loss": value})
    if flush:
        history.flush()
    return history


def saved(history):
    file = io.BytesIO()
    torch.save(history.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def die_after_a_flush(directory):
    log(log(tc.History(directory), 3, 2), 1, flush=False)
    os.kill(os.getpid(), signal.SIGKILL)
