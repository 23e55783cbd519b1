"""Teaches einops our tensors. It finds its backends among the subclasses of its own base class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops._backends import AbstractBackend

from lazygrad.functions.einsum import einsum
from lazygrad.functions.joining import cat, stack
from lazygrad.tensor.core import Tensor

_REDUCTIONS = {"max": "amax", "min": "amin"}


class Backend(AbstractBackend):
    framework_name = "lazygrad"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def to_numpy(self, x: Tensor) -> Any:
        return x.numpy()

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        if operation == "prod":  # which takes one dimension at a time
            for axis in sorted(axes, reverse=True):
                x = x.prod(axis)
            return x
        result: Tensor = getattr(x, _REDUCTIONS.get(operation, operation))(axes)
        return result

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        for axis in sorted(pos2len):
            x = x.unsqueeze(axis)
        return x.expand([pos2len.get(axis, -1) for axis in range(n_axes)])

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return cat(tensors, axis)

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return einsum(pattern, *operands)
