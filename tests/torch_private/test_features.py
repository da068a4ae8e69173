import subprocess
import sys

import pytest
import torch

from torchcrew.torch_private import features


def test_this_torch_has_every_feature():
    missing = {feature: features.lacking(feature) for feature in features.missing()}
    if torch.__version__ < "2.8":  # Its CPU builds have no flight recorder.
        missing.pop(features.Feature.FLIGHT_RECORDER, None)
    if torch.__version__ < "2.7":  # Nor can they count a storage's users.
        missing.pop(features.Feature.STORAGE_USERS, None)
    if torch.__version__ < "2.8" and not torch.distributed.is_nccl_available():
        missing.pop(features.Feature.FLIGHT_RECORDER, None)  # Gloo had none.
    assert missing == {}


def test_the_table_loads_no_torch():
    code = "import sys, torchcrew.torch_private.groups; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize(
    ("need", "is_met"),
    [
        ("torch.nn:Linear.forward", True),
        ("torch.nn:Linear.forward(self, input)", True),
        ("torch.nn:Linear.forward(self, x)", False),
        ("torch.nn:Linear.forward[weight, bias]", True),
        ("torch.nn:Linear.forward[weight, offset]", False),
        ("torch.nn:Linear.backward", False),
        ("torch.nowhere:Linear", False),
        ("torch.nowhere:Linear | torch.nn:Linear(bias)", True),
    ],
)
def test_names_and_signatures_are_checked(monkeypatch, need, is_met):
    monkeypatch.setattr(features.Feature.GROUP_LIST, "needs", (need,))
    assert features.lacking.__wrapped__(features.Feature.GROUP_LIST) == (() if is_met else (need,))
