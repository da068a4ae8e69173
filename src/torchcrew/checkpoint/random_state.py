"""The state of the global random generators of one rank."""

import random
from typing import Any

import numpy as np
import torch

from torchcrew.runtime.devices import get_device


def get_random_state() -> dict[str, Any]:
    device = get_device()
    generators = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        generators[device.type] = torch.get_device_module(device.type).get_rng_state(device)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": {kind: state.numpy().tobytes() for kind, state in generators.items()},
    }


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    device = get_device()
    for kind, content in state["torch"].items():
        tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        if kind == "cpu":
            torch.set_rng_state(tensor)
        elif kind == device.type:
            torch.get_device_module(kind).set_rng_state(tensor, device)
