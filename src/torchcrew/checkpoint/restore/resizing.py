"""The state of a rank at another world size, from the states of all the ranks that saved."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchcrew.checkpoint.adapters import DictState
from torchcrew.checkpoint.capture import State, kind_of
from torchcrew.checkpoint.failures import CheckpointError, some
from torchcrew.checkpoint.restore.counts import counts_in, may_be_of_a_rank
from torchcrew.checkpoint.tensors import TensorReader
from torchcrew.checkpoint.values import KeyPath, decode, decode_plain, dotted, encode, encode_plain
from torchcrew.data.loader import ShardedLoader
from torchcrew.data.randomness import derive
from torchcrew.models.wrapped import unwrap
from torchcrew.runtime.collectives import all_gather
from torchcrew.runtime.identity import get_rank
from torchcrew.runtime.seeds import get_random_state, seed_everything, set_random_state
from torchcrew.runtime.shares import get_data_split

Description = dict[str, Any]  # The content of one rank's file.

# They count nothing for a single rank.
_COUNT_STEPS = torch.optim.lr_scheduler.LRScheduler, torch.GradScaler


class _SavedStates(Sequence[Any]):
    """An object's state on each rank that saved. Each is read when it is asked for."""

    def __init__(self, nodes: list[Any], reader: TensorReader) -> None:
        self._nodes, self._reader = nodes, reader

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _SavedStates(self._nodes[index], self._reader)
        state = decode(self._nodes[index], (), lambda path, key: self._reader.into(key))
        self._reader.read()
        return state


def merge_entries(
    state: State, saved: list[Description], reader: TensorReader, step: int, *, strict: bool
) -> tuple[dict[str, Any], str]:
    """This rank's entries, and what to tell the user. If `strict`, what cannot be merged raises."""
    entries, unmerged, totals = dict(saved[0]["entries"]), list[str](), list[str]()
    for name, value in state.items():
        if name not in entries or entries[name]["kind"] != kind_of(value):
            continue  # Loading says so.
        entry, nodes = entries[name], [each["entries"][name]["state"] for each in saved]
        owner = unwrap(value) if entry["kind"] == "model" else value
        if merge := getattr(owner, "merge_state_dicts", None):
            merged = merge(_SavedStates(nodes, reader))
            merged = merged if entry["kind"] == "object" else dict(merged)
            entries[name] = {**entry, "state": encode(merged, (), lambda _, t: reader.hold(t))}
            continue
        if entry["kind"] == "optimizer":
            nodes = join_parts(nodes)
            entries[name] = {**entry, "state": nodes[0]}
        problem = _differences(name, nodes, entry.get("from_first", ()))
        if not problem and entry["kind"] == "object" and not isinstance(value, _COUNT_STEPS):
            steps = max(step, saved[0].get("updates", 0))
            counts = _counts(name, value, nodes[0], reader, steps)
            is_of_run = len(saved) == 1 and isinstance(value, DictState)
            own = (key for key in counts if _may_be_own(counts[key], state, saved, steps))
            if not is_of_run and (suspects := [f"{key} ({counts[key]})" for key in own]):
                problem = f"{some(suspects)} may count one rank's data, and not the whole run's"
            elif len(saved) == 1:
                totals += counts
        if problem and strict:
            raise CheckpointError(
                f"it was saved at world size {len(saved)}, and {problem}. Restore it at that size, "
                f"leave {name} out, or {_how_to_merge(name, value)}"
            )
        unmerged += [name] if problem else []
    remark = f". WARNING: every rank gets rank 0's {some(unmerged)}" if unmerged else ""
    if totals:
        remark += (
            f". Each rank gets {some(totals)} as saved, which is right for a count of the whole "
            "run. One of a rank's own data needs merge_state_dicts"
        )
    return entries, remark


def _how_to_merge(name: str, value: Any) -> str:
    if isinstance(value, DictState):
        return (
            f"make {name} a subclass of dict with a method merge_state_dicts(states) that makes "
            "this rank's values from those of all saved ranks"
        )
    target = f"torchcrew.unwrap({name})" if kind_of(value) == "model" else name
    return (
        "say how to make this rank's state from those of all saved ranks. If rank 0's is right "
        "for all, as a count for the whole run is, put this line before restore(): "
        f"{target}.merge_state_dicts = lambda states: states[0]"
    )


def join_parts(nodes: list[Any]) -> list[Any]:
    """An optimizer's states, each with those of the parameters that only other ranks held."""
    tables = [_items(node) for node in nodes]
    union: dict[str, Any] = {}
    for table in reversed(tables):
        union |= {json.dumps(pair[0]): pair for pair in table["state"]["dict"]}
    joined = []
    for table in tables:
        own = {json.dumps(pair[0]): pair for pair in table["state"]["dict"]}
        whole = {**table, "state": {"dict": list((union | own).values())}}
        joined.append({"dict": [list(pair) for pair in whole.items()]})
    return joined


def _items(node: Any) -> dict[str, Any]:
    """The encoded values of an encoded dict, by key. Anything else has none."""
    pairs: Any = node.get("dict", node.get("OrderedDict", ())) if isinstance(node, dict) else ()
    return {key if isinstance(key, str) else json.dumps(key): value for key, value in pairs}


def _differences(name: str, nodes: list[Any], from_first: Sequence[str]) -> str:
    def paths(first: Any, other: Any, path: KeyPath) -> Iterator[KeyPath]:
        if first is other or json.dumps(first) == json.dumps(other):  # NaN equals NaN as text.
            return
        ours, theirs = _items(first), _items(other)
        if not ours or not theirs:
            yield path
        for key in ours | theirs if ours and theirs else ():
            if len(path) > 1 or key not in from_first:
                yield from paths(ours.get(key), theirs.get(key), (*path, key))

    found = dict.fromkeys(path for node in nodes for path in paths(nodes[0], node, (name,)))
    return f"the ranks differed in {some(map(dotted, found))}" if found else ""


def _counts(name: str, value: Any, node: Any, reader: TensorReader, steps: int) -> dict[str, int]:
    def fetch(path: KeyPath, key: str) -> Any:
        return reader.into(key) if reader.shape(key).numel() == 1 else None

    saved = decode(node, (), fetch)
    reader.read()
    return dict(counts_in(saved, value.state_dict(), (name,), steps))


def _may_be_own(count: int, state: State, saved: list[Description], steps: int) -> bool:
    """Whether a rank may have got it by counting its own data. Only a saved loader can deny it."""
    verdicts = []
    for name, loader in state.items():
        if isinstance(loader, ShardedLoader) and name in saved[0]["entries"]:
            place = _items(saved[0]["entries"][name]["state"])
            shapes = saved[0].get("changes", {}).get("batches", {}).get(name, [])
            verdicts.append(may_be_of_a_rank(count, loader, place, shapes, len(saved), steps))
    return any(verdicts) if verdicts else len(saved) > 1


def carry_random_state(saved: list[Any], step: int) -> None:
    """Collective. A generator that was alike on all ranks goes on, and the others get new seeds.

    A single saved rank does not tell, so then it goes by how the ranks are seeded now.
    """
    saved = [_by_generator(node) for node in saved]
    present = _by_generator(encode_plain(get_random_state()))
    everyone = all_gather({key: derive(node) for key, node in present.items()})
    chosen = {}
    for key, first in saved[0].items():
        if key not in present:  # Another type of device.
            continue
        distinct = len({json.dumps(each.get(key)) for each in saved})
        if len(saved) == 1:
            stream = [each.get(key) for each in everyone].index(everyone[get_rank()][key])
        else:  # Where some agreed, those were tensor-parallel peers.
            stream = get_rank() if distinct == len(saved) else get_data_split()[0]
        if distinct == 1 and (len(saved) > 1 or stream == 0):
            chosen[key] = first
        else:
            seed_everything(derive(first, step, stream))
            chosen[key] = _by_generator(encode_plain(get_random_state()))[key]
    state: dict[str, Any] = {"torch": {}}
    for (*outer, last), node in (present | chosen).items():
        (state["torch"] if outer else state)[last] = decode_plain(node)
    set_random_state(state)


def _by_generator(node: Any) -> dict[KeyPath, Any]:
    state = _items(node)
    found: dict[KeyPath, Any] = {("torch", kind): x for kind, x in _items(state["torch"]).items()}
    return found | {(key,): state[key] for key in ("python", "numpy")}
