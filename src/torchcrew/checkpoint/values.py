"""A state dict as JSON, from which it comes back without running any code.

Numbers, strings, None and lists stand for themselves. Anything else is an object whose one key
names its type. Tensors are stored elsewhere, and stand here by their key.
"""

import base64
import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcrew.checkpoint.failures import CheckpointError
from torchcrew.models.wrapped import is_dtensor
from torchcrew.runtime.nested import is_plain_dense

KeyPath = tuple[Any, ...]  # The keys and indices that lead to a value.

PLAIN = frozenset({int, float, str, bool, type(None)})
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_dense(value: object) -> bool:
    return is_plain_dense(value) or is_dtensor(value)


def encode(value: Any, path: KeyPath, store: Callable[[KeyPath, torch.Tensor], str]) -> Any:
    """`store` takes each tensor, and returns its key."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if is_dense(value):
        return {"tensor": store(path, value)}
    if kind in (list, deque, *_SEQUENCES.values()):
        items = [
            item if type(item) in PLAIN else encode(item, (*path, index), store)
            for index, item in enumerate(value)
        ]
        if kind is list:
            return items
        if kind in (set, frozenset):  # So that equal sets are equal as text, on every rank.
            items.sort(key=repr)
        return {kind.__name__: [items, value.maxlen] if kind is deque else items}
    if kind in (defaultdict, *_MAPPINGS.values()):
        pairs = [[encode(k, path, store), encode(v, (*path, k), store)] for k, v in value.items()]
        if kind is not defaultdict:
            return {kind.__name__: pairs}
        factory = value.default_factory
        return {"defaultdict": [pairs, factory.__name__ if factory in _FACTORIES.values() else ""]}
    return _encode_leaf(value, path)


def encode_plain(value: Any) -> Any:
    """For a value that holds no tensor, such as the random state."""
    return encode(value, (), lambda path, tensor: "")


def decode_plain(node: Any) -> Any:
    def refuse(path: KeyPath, key: str) -> torch.Tensor:
        raise CheckpointError(f"its random state refers to a tensor, {key}")

    return decode(node, (), refuse)


def _encode_leaf(value: Any, path: KeyPath) -> dict[str, str]:
    if isinstance(value, Path):
        return {"path": str(value)}
    content = io.BytesIO()
    if type(value) is bytes:
        tag = "bytes"
        content.write(value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        np.save(content, value, allow_pickle=False)
    else:
        tag = "torch"
        try:  # Now, not when the run needs it back.
            torch.save(value, content)
            _load(content.getvalue())
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{dotted(path)} is a {type(value).__qualname__}, which could not be restored "
                "without running code. Have state_dict() return tensors, arrays and built-in "
                "types, or allow the class with torch.serialization.add_safe_globals"
            ) from error
    return {tag: base64.b64encode(content.getbuffer()).decode()}


def decode(node: Any, path: KeyPath, fetch: Callable[[KeyPath, str], torch.Tensor]) -> Any:
    """`fetch` gives the tensor for each key."""
    if isinstance(node, list):
        return [
            item if type(item) in PLAIN else decode(item, (*path, index), fetch)
            for index, item in enumerate(node)
        ]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return fetch(path, content)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, path, fetch))
    if tag == "deque":
        return deque(decode(content[0], path, fetch), content[1])
    if tag in _MAPPINGS:
        keys = [decode(key, path, fetch) for key, _ in content]
        pairs = zip(keys, content, strict=True)
        return _MAPPINGS[tag]({key: decode(pair[1], (*path, key), fetch) for key, pair in pairs})
    if tag == "defaultdict":
        return defaultdict(_FACTORIES.get(content[1]), decode({"dict": content[0]}, path, fetch))
    return Path(content) if tag == "path" else _decode_leaf(tag, base64.b64decode(content))


def _decode_leaf(tag: str, content: bytes) -> Any:
    if tag == "bytes":
        return content
    if tag == "torch":
        return _load(content)
    array = np.load(io.BytesIO(content), allow_pickle=False)
    return array if tag == "array" else array[()]


def _load(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
