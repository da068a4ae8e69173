"""Where an operation moves the dimension along which a tensor holds the batch's samples.

Each rule gives the result's dimension, `UNKNOWN`, or `GONE` if the result is of only some samples.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

UNKNOWN, GONE = -1, -2

_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"}
_SWAPS = {"transpose", "swapaxes", "swapdims"}
_REORDERS = {"movedim", "moveaxis", "tensordot", "inner", "einsum", "rot90"}
_PICKS = {"select": 1, "narrow": 1, "unbind": 1, "index_select": 1}  # The place of `dim`.
_PICKS |= {"split": 2, "chunk": 2, "tensor_split": 2, "split_with_sizes": 2}
_OF_MATRICES = {"cov", "corrcoef", "pdist", "svd", "linalg_svd", "linalg_svdvals"}
# The place of `dim` among the arguments of those that work along it.
ALONG = dict.fromkeys(("sum", "nansum", "mean", "count_nonzero", "any", "all", "prod"), 1)
ALONG |= dict.fromkeys(("var", "std", "var_mean", "std_mean", "median", "logsumexp"), 1)
ALONG |= dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "sort", "argsort"), 1)
ALONG |= dict.fromkeys(("softmax", "log_softmax", "cumsum", "logcumsumexp"), 1)
ALONG |= dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "normalize"), 2)
ALONG |= dict.fromkeys(("topk", "kthvalue", "quantile", "cosine_similarity"), 2)


def argument(args: Sequence[Any], kwargs: dict[str, Any], place: int, *names: str) -> Any:
    named = (kwargs[name] for name in names if name in kwargs)
    return args[place] if place < len(args) else next(named, None)


def dims_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """Those of its first argument along which an operation of `ALONG` works."""
    ndim, dims = args[0].dim(), argument(args, kwargs, ALONG[name], "dim", "axis")
    if dims is None and name in ("topk", "kthvalue", "sort", "argsort", "softmax", "log_softmax"):
        dims = -1
    if dims is None and name == "cosine_similarity":
        dims = 1
    if type(dims) is int:
        dims = [dims]
    is_given = isinstance(dims, Sequence) and len(dims) > 0
    return [each % max(ndim, 1) for each in dims] if is_given else list(range(ndim))


def mixes(name: str, args: Sequence[Any], kwargs: dict[str, Any], ndim: int, dim: int) -> bool:
    """Whether an operation that `ALONG` lacks mixes its first argument's elements along `dim`."""
    if name in ("roll", "flip"):
        dims = kwargs.get("dims", args[2:] if name == "roll" else args[1:])
        dims = [dims] if type(dims) is int else dims
        return any(each % ndim == dim for each in (dims[0] if _is_listed(dims) else dims))
    if name == "batch_norm":
        return dim != 1 and bool(kwargs.get("training"))
    return name in _OF_MATRICES and dim >= ndim - 2


def _is_listed(values: Sequence[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], Sequence)


def moved(name: str, args: Any, kwargs: Any, tensor: Tensor, dim: int, result: Tensor) -> int:
    """For the argument `tensor`, which has its samples along `dim`."""
    is_first = bool(args) and args[0] is tensor
    if name == "getitem" and is_first:
        return _indexed(args[1], tensor, dim)
    if name in _PICKS and is_first:
        along = (argument(args, kwargs, _PICKS[name], "dim") or 0) % tensor.dim()
        if dim in (along, UNKNOWN):
            return GONE
        return dim - (along < dim and result.dim() < tensor.dim())
    if dim == UNKNOWN or not result.dim():
        return UNKNOWN
    if name in _RESHAPES:
        before = math.prod(tensor.shape[:dim])
        fitting = (d for d in range(result.dim()) if math.prod(result.shape[:d]) == before)
        return next((d for d in fitting if result.size(d) >= min(tensor.size(dim), 2)), UNKNOWN)
    if name in ALONG and is_first:
        is_kept = result.dim() == tensor.dim()
        return dim if is_kept else dim - sum(each < dim for each in dims_of(name, args, kwargs))
    if name == "squeeze" and len(args) == 1 and not kwargs and tensor.size(dim) == 1:
        return UNKNOWN  # It would have left a longer batch.
    if (order := _order(name, args, kwargs, tensor, result)) is not None:
        return order.index(dim) if dim in order else GONE
    if name in ("cat", "concat", "concatenate"):
        along = (argument(args, kwargs, 1, "dim", "axis") or 0) % result.dim()
        return dim if along != dim or result.requires_grad else GONE
    if broadcasts(name):
        return dim + result.dim() - tensor.dim()
    if name in ("repeat", "tile", "broadcast_to"):  # New dimensions come first.
        place = dim + result.dim() - tensor.dim()
        return place if result.size(place) == tensor.size(dim) else UNKNOWN
    is_alike = (dim == 0 or result.dim() == tensor.dim()) and name not in _REORDERS
    return dim if is_alike and result.size(dim) == tensor.size(dim) else UNKNOWN


def is_reshape(name: str) -> bool:
    return name in _RESHAPES


def broadcasts(name: str) -> bool:
    arithmetic = ("add", "sub", "mul", "div", "pow", "where", "maximum", "minimum")
    return name in (*arithmetic, "lt", "le", "gt", "ge", "expand", "expand_as", "masked_fill")


def _order(name: str, args: Any, kwargs: Any, tensor: Tensor, result: Tensor) -> Any:
    """For each dimension of the result, that of `tensor`, if the operation only rearranges them."""
    order: list[int | None] = list(range(ndim := tensor.dim()))
    rest = [*args[1:], *kwargs.values()]
    if name in ("T", "t"):
        return order[::-1]
    if name in _SWAPS or name == "mT":
        first, second = rest or (-1, -2)
        order[first], order[second] = order[second], order[first]
        return order
    if name == "permute":
        return [each % ndim for each in (rest[0] if isinstance(rest[0], Sequence) else rest)]
    if name in ("unsqueeze", "stack"):
        order.insert((argument(args, kwargs, 1, "dim") or 0) % result.dim(), None)
        return order
    if name == "squeeze":
        given = rest[0] if rest and isinstance(rest[0], Sequence) else rest or range(ndim)
        return [d for d in range(ndim) if tensor.size(d) > 1 or not {d, d - ndim} & set(given)]
    return None


def _indexed(index: Any, tensor: Tensor, dim: int) -> int:
    items = list(index) if type(index) is tuple else [index]
    if dim == UNKNOWN:
        return UNKNOWN if len(items) > 1 and _is_whole(items[0]) else GONE
    widths = [_width(item) for item in items]
    place = result = 0
    for item, width in zip(items, widths, strict=True):
        width = tensor.dim() - sum(widths) if item is Ellipsis else width
        if place <= dim < place + width:
            if _is_whole(item):
                return result + dim - place
            # A mask of whole samples may pick a single one. One of their elements picks from all.
            is_mask = torch.is_tensor(item) and item.dtype == torch.bool
            return result if is_mask and (width > 1 or tensor.dim() <= 2) else GONE
        if torch.is_tensor(item) or isinstance(item, list):
            return UNKNOWN
        place += width
        result += width if item is Ellipsis else item is None or isinstance(item, slice)
    return result + dim - place


def _is_whole(item: Any) -> bool:
    return item is Ellipsis or (
        type(item) is slice and item.start is item.stop is item.step is None
    )


def _width(item: Any) -> int:
    """How many dimensions it indexes."""
    if torch.is_tensor(item) and item.dtype == torch.bool:
        return item.dim()
    return int(item is not None and item is not Ellipsis)


def letters_of(name: str, args: Any) -> tuple[list[Tensor], list[str], str] | None:
    """A product's operands, their dimensions and those of its result, as `einsum` writes them."""
    if name == "einsum" and isinstance(args[0], str) and "->" in args[0] and "." not in args[0]:
        inputs, result = args[0].replace(" ", "").split("->")
        operands = args[1] if isinstance(args[1], Sequence) else args[1:]
        return list(operands), inputs.split(","), result
    if name not in ("matmul", "mm", "mv", "dot", "linear", "cdist") or len(args) < 2:
        return None
    left, right = {1: "j", 2: "ij"}.get(args[0].dim()), {1: "j", 2: "jk"}.get(args[1].dim())
    if not (left and right):
        return None
    right = right[::-1] if name in ("linear", "cdist") else right
    return list(args[:2]), [left, right], (left + right).replace("j", "")
