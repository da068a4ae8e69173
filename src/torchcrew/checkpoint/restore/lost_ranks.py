"""Restoring a checkpoint in which a rank that had died has a copy of another rank's state.

What the ranks build alike is taken from the copy. What they build differently must stay different,
such as generators that are seeded by rank.
"""

from typing import Any

from torchcrew.checkpoint.capture import State, is_history, kind_of
from torchcrew.checkpoint.failures import say_on_main
from torchcrew.checkpoint.restore.resizing import Description
from torchcrew.checkpoint.values import decode_plain, encode
from torchcrew.data.randomness import derive
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank
from torchcrew.runtime.rank_streams import reseeded
from torchcrew.runtime.seeds import get_random_state, seed_everything
from torchcrew.text import rank_list

_GENERATORS = ("python", "numpy", "torch")


def say_if_inexact(step: int, lost: list[int]) -> None:
    if lost:
        say_on_main(
            f"step {step} was saved after {rank_list(lost)} had died, so the resume is inexact: "
            "the weights are whole, but the random numbers differ from here on"
        )


def adapt_copy(own: Description, state: State, lost: list[int]) -> None:
    """Collective. Change this rank's description in place, if it is a copy."""
    if not lost:
        return
    present = get_random_state()
    built = {("", key): _encoded(present[key]) for key in _GENERATORS}
    for name, value in state.items():
        # A History tells by itself that a state is another rank's.
        if kind_of(value) == "object" and not is_history(value):
            items = value.state_dict()
            for key, item in items.items() if isinstance(items, dict) else ():
                built[name, key] = _encoded(item)
    everyone = all_gather({key: derive(node) for key, node in built.items()})
    if get_rank() not in lost:
        return
    ours, theirs = everyone[get_rank()], everyone[own["copy_of"]]
    apart = {key: node for key, node in built.items() if ours[key] != theirs.get(key) and node}
    for name, entry in own["entries"].items():
        for pair in entry["state"].get("dict", ()) if isinstance(entry["state"], dict) else ():
            if isinstance(pair[0], str):
                pair[1] = apart.get((name, pair[0]), [pair[1]])[0]
    random = decode_plain(own["random"])
    seed_everything(derive(own["random"], get_rank()))
    fresh = get_random_state()
    random |= {key: fresh[key] for key in _GENERATORS if ("", key) in apart}
    random["own"] = random["own"] and reseeded(random["own"])
    own["random"] = _encoded(random)[0]


def _encoded(value: Any) -> list[Any]:
    """Empty for a value that holds tensors."""
    tensors: list[object] = []

    def store(path: object, tensor: object) -> str:
        tensors.append(tensor)
        return ""

    node = encode(value, (), store)
    return [] if tensors else [node]
