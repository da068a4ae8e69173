"""The objects that the tests save, and what they look at afterwards."""

import random

import numpy as np
import torch
from torch import nn

import torchcrew as tc
from torchcrew.checkpoint import lock


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def one_draw_of_each():
    return torch.rand(1).item(), random.random(), np.random.rand()


class Run:
    """A model whose every number is the step at which it was saved."""

    def __init__(self, directory, keep=1, width=8):
        layers = nn.Linear(width, width), nn.Linear(width, width)
        self.model = tc.wrap_model(nn.Sequential(*layers), strategy="fsdp")
        self.checkpointer = tc.Checkpointer(directory, keep=keep, model=self.model)

    @torch.no_grad()
    def fill(self, value):
        for parameter in self.model.parameters():
            parameter.fill_(value)

    def save(self, step, blocking=True):
        self.fill(step)
        self.checkpointer.save(step, blocking=blocking)
        self.fill(-1)

    def restore(self):
        step = self.checkpointer.restore()
        assert all((tensor == step).all() for tensor in tc.full_state_dict(self.model).values())
        return step


def names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != lock.NAME)
