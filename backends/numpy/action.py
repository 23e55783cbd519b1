"""What each primitive op is turned into.

A broadcast is never carried out until something needs it. So a step's array has the step's rank, but size 1 on
every axis along which it does not vary. That shape is its *extent*, and it is known before the program runs.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape

Array = NDArray[Any]
Function = Callable[..., Any]


class Memory(Enum):
    """Where an action's result lies."""

    FRESH = auto()  # in new memory
    REUSING = auto()  # the same, unless it is given an operand as `out=`
    WHOLE_VIEW = auto()  # perhaps in its first operand's memory, with every element there once
    VIEW = auto()  # perhaps in its first operand's memory, in any other way
    IN_PLACE = auto()  # in its first operand, which it changes. It takes an undo log, or None, as a last operand


class Action(NamedTuple):
    function: Function  # from the operands' arrays to the result's
    extent: Shape
    memory: Memory = Memory.FRESH

    @property
    def is_view(self) -> bool:
        return self.memory in (Memory.WHOLE_VIEW, Memory.VIEW)


class Operand(NamedTuple):
    """What is known of an operand before the program runs."""

    op: Op
    arg: Any
    shape: Shape
    extent: Shape
    dtype: DType


def spread(x: Array, shape: Shape) -> Array:
    """A view of `x` broadcast to `shape`."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def spread_along(operand: Operand, axes: tuple[int, ...]) -> Shape:
    """The operand's extent with `axes` at their full size."""
    return tuple(operand.shape[axis] if axis in axes else size for axis, size in enumerate(operand.extent))


def identity(x: Array) -> Array:
    return x
