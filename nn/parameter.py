"""The tensors that a module trains, and those that it only keeps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import lazygrad as lg
from lazygrad import Tensor, _internal


class Parameter(Tensor):
    """A tensor that a `Module` lists in `parameters()` once it is an attribute. It shares `data`'s memory."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        if data is None:
            data = lg.empty(0)
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, not {_internal.kind_of(data)}")
        return _internal.writable(data).detach().as_subclass(cls).requires_grad_(requires_grad)

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        pass

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a `Module` lists in `buffers()` once it is an attribute. It shares `data`'s memory."""

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        if data is None:
            data = lg.empty(0)
        _internal.need_tensors("Buffer", data)
        return _internal.writable(data).detach().as_subclass(cls).requires_grad_(data.requires_grad)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent


@_internal.locked
def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad = parameter.grad.detach().zero_()
