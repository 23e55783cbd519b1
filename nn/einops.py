"""The layers of `einops.layers.torch`, as lazygrad's modules. They need the einops package."""

from __future__ import annotations

import importlib
from typing import Any

from lazygrad import _internal
from lazygrad.nn.module import Module

__all__ = ["Rearrange", "Reduce"]


class _Layer(Module):
    def __init__(self, function: str, arguments: tuple[str, ...], axes_lengths: dict[str, int]) -> None:
        super().__init__()
        self._function = getattr(importlib.import_module("einops"), function)
        self._arguments, self.axes_lengths = arguments, axes_lengths

    def forward(self, input: Any) -> Any:
        return self._function(input, *self._arguments, **self.axes_lengths)

    def extra_repr(self) -> str:
        return ", ".join([*map(repr, self._arguments), *(f"{name}={n}" for name, n in self.axes_lengths.items())])


class Rearrange(_Layer):
    """`einops.rearrange` as a layer."""

    def __init__(self, pattern: str, **axes_lengths: int) -> None:
        super().__init__("rearrange", (pattern,), axes_lengths)


class Reduce(_Layer):
    """`einops.reduce` as a layer."""

    def __init__(self, pattern: str, reduction: str, **axes_lengths: int) -> None:
        super().__init__("reduce", (pattern, reduction), axes_lengths)


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
