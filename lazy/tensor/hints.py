"""Words for two mistakes of ported code, whose errors would otherwise point far from the cause.

One is to pass PyTorch's own tensor. The other is `Tensor([1, 2])` or `Tensor(3)`, which are `tensor(...)` here and
float32 in PyTorch. Such a tensor is noted when it is made, and an error looks for it behind the values at fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import float32
from lazygrad.runtime.cell import Cell
from lazygrad.tensor.nested import leaves

if TYPE_CHECKING:
    from lazygrad.tensor.core import Tensor

Error = TypeVar("Error", bound=Exception)
P = ParamSpec("P")
R = TypeVar("R")

# A cell keeps its note through writes, and a node passes it to what is computed from it.
_notes: WeakKeyDictionary[Cell | Node, str] = WeakKeyDictionary()


def is_pytorchs(value: object) -> bool:
    """Whether it is one of PyTorch's tensors or modules."""
    bases = [(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__]
    return ("torch", "Tensor") in bases or ("torch", "Module") in bases


def kind_of(value: object) -> str:
    """The name of its type, for a message. PyTorch's types have the names of ours, so those need more."""
    if not is_pytorchs(value):
        return type(value).__name__
    advice = "convert tensors with lazygrad.from_torch, or keep to PyTorch and use lazygrad.torch_device()"
    return f"PyTorch {type(value).__name__} ({advice})"


def note_constructed(tensor: Tensor, data: object) -> None:
    """Called for `Tensor(data)`."""
    if hasattr(data, "__index__") and not hasattr(data, "__len__"):
        note = f"Tensor({data}) holds the number {data}, where PyTorch's makes {data} floats: use FloatTensor({data})"
    elif tensor._dtype is not float32:
        note = f"Tensor(data) gave {tensor._dtype.name}, where PyTorch's gives float32: use FloatTensor(data)"
    else:
        return
    _notes[tensor._cell] = _notes[tensor._cell.node] = note


def note_moved(source: Tensor, result: Tensor) -> None:
    if _notes and (note := _note_behind(source._cell)):
        _notes[result._cell] = _notes[result._cell.node] = note


def _note_behind(cell: Cell) -> str | None:
    """It looks back only as far as the difference still shows: in the dtype, or in having one element."""
    if cell in _notes:
        return _notes[cell]
    waiting, seen = [cell.node], set()
    while waiting:
        node = waiting.pop()
        if node in _notes:
            return _notes[node]
        if node not in seen and (node.dtype is not float32 or node.size == 1):
            seen.add(node)
            waiting += [src for src in node.srcs if src.dtype is node.dtype or not src.shape]
    return None


def hinted(error: Error, *values: object) -> Error:
    """`error`, with a word on `Tensor(data)` if that made one of `values`, which may be nested."""
    if not _notes or len(error.args) != 1 or not isinstance(error.args[0], str) or "FloatTensor" in error.args[0]:
        return error
    try:
        cells = [getattr(value, "_cell", None) for value in leaves(values)]
    except ValueError:  # they hold themselves, which is what `error` says
        return error
    for cell in cells:
        if isinstance(cell, Cell) and (note := _note_behind(cell)):
            error.args = (f"{error.args[0]}. In lazygrad, {note}",)
            break
    return error


def hinting(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator that passes what `function` raises through `hinted`, with its arguments."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hinted(error, args, kwargs)
            raise

    return call
