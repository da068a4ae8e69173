"""Which gradients are reduced together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Bucket = tuple[int, ...]  # Indices into a table.


@dataclass(frozen=True)
class ParameterTable:
    """The parameters whose gradients are reduced, in the order of torch's reducer."""

    names: list[str]
    parameters: list[Tensor]
    sparse: list[bool]

    def zeros(self, index: int) -> Tensor:
        """The gradient of a parameter that was not used."""
        parameter = self.parameters[index]
        if not self.sparse[index]:
            return torch.zeros_like(parameter)
        return (
            parameter.new_zeros(1, *parameter.shape[1:])
            .to_sparse(1)
            .sparse_resize_(parameter.shape, 1, parameter.dim() - 1)
        )

    def conform(self, index: int, gradient: Tensor) -> Tensor:
        """`gradient`, sparse or dense as the other ranks expect it."""
        if gradient.is_sparse == self.sparse[index]:
            return gradient
        return gradient.to_dense() if gradient.is_sparse else gradient.to_sparse(1)

    def gradients(self, bucket: Bucket) -> list[Tensor]:
        """The bucket's gradients, after making them exist and conform."""
        gradients = []
        for index in bucket:
            parameter = self.parameters[index]
            gradient = parameter.grad
            if gradient is None:
                gradient = parameter.grad = self.zeros(index)
            elif gradient.is_sparse != self.sparse[index]:
                gradient = parameter.grad = self.conform(index, gradient)
            gradients.append(gradient)
        return gradients


def assign(table: ParameterTable, limits: Sequence[int]) -> list[Bucket]:
    """Fill buckets by torch's rule, from the last parameter: backward usually begins there.

    `limits` are the bytes at which successive buckets close. The last holds for all the rest.
    """
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int, int]] = {}
    for index, parameter in reversed(list(enumerate(table.parameters))):
        if table.sparse[index]:
            buckets.append([index])
            continue
        kind = (parameter.dtype, parameter.device)
        members, size, closed = filling.get(kind, ([], 0, 0))
        if not members:
            buckets.append(members)
        members.append(index)
        size += bytes_of(parameter)
        is_full = size >= limits[min(closed, len(limits) - 1)]
        filling[kind] = ([], 0, closed + 1) if is_full else (members, size, closed)
    return sorted(map(tuple, buckets), key=min, reverse=True)


def bytes_of(tensor: Tensor) -> int:
    """The size of a tensor's values, and of its indices too if it is sparse."""
    if tensor.is_sparse:
        merged = tensor.coalesce()
        return bytes_of(merged.values()) + bytes_of(merged.indices())
    return tensor.numel() * tensor.element_size()
