"""The divisors inside a loss that torch.compile has made into one node. This imports torch."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

_MEAN = 1
_PASSING = {"neg", "expand", "view", "unsqueeze", "clone", "_to_copy", "convert_element_type"}


@dataclass(frozen=True)
class Branch:
    """What the gradient of the loss is scaled by, on its way to one of the terms."""

    divisors: tuple[Any, ...] = ()
    multipliers: tuple[Any, ...] = ()
    stored: Tensor | None = None  # A divisor that backward reads from this very tensor.


_known: "weakref.WeakKeyDictionary[type, dict[int, Any]]" = weakref.WeakKeyDictionary()


def branches_of(node: Any, output: int) -> list[Branch]:
    """The branches below an output of one element. There are none if torch does not tell."""
    try:
        known = _known.setdefault(node._forward_cls, {})
        if output not in known:
            known[output] = _read(node._forward_cls, output)
        inputs, branches = known[output]
        values = dict(zip(inputs, [*node.symints, *node.saved_tensors], strict=False))
        with torch.no_grad():
            return [_evaluated(branch, values) for branch in branches]
    except (AttributeError, LookupError, TypeError):
        return []


def _read(function: Any, output: int) -> tuple[list[fx.Node], list[Branch]]:
    info = function._lazy_backward_info
    module = info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    tangents = [node for node in inputs if node.name.startswith("tangents")]
    earlier = function.metadata.output_info[
        : output - function.metadata.num_mutated_inp_runtime_indices
    ]
    branches, stack = [], [(tangents[sum(each.requires_grad for each in earlier)], Branch())]
    while stack:
        node, branch = stack.pop()
        for user in node.users:
            name = str(user.target).split(".")[-2:][0]
            other = next((each for each in user.args[:2] if each is not node), None)
            if name in _PASSING:
                stack.append((user, branch))
            elif name == "div" and user.args[0] is node:
                stack.append((user, replace(branch, divisors=(*branch.divisors, other))))
            elif name == "mul" and _is_number(other):
                stack.append((user, replace(branch, multipliers=(*branch.multipliers, other))))
            elif name.startswith("nll_loss") and user.args[4] == _MEAN:
                branches.append(replace(branch, divisors=(*branch.divisors, user.args[6])))
            elif branch not in branches:
                branches.append(branch)
    return inputs, branches


def _is_number(value: Any) -> bool:
    example = value.meta.get("val") if isinstance(value, fx.Node) else value
    return example is not None and not getattr(example, "ndim", 0)


def _evaluated(branch: Branch, values: dict[fx.Node, Any]) -> Branch:
    def value_of(node: fx.Node) -> Any:
        if node not in values:
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    def numbers(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        found = fx.map_arg(arguments, value_of)
        return tuple(each for each in found if not torch.is_tensor(each) or each.numel() == 1)

    stored = [
        values[node]
        for node in branch.divisors
        if getattr(node, "op", "") == "placeholder" and not node.name.startswith("primals")
    ]
    own = (each for each in stored if torch.is_tensor(each))
    own = (each for each in own if each.numel() == 1 and each.is_floating_point())
    return Branch(numbers(branch.divisors), numbers(branch.multipliers), next(own, None))
