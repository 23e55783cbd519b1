"""The base of the layers that are one function with its settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad import Tensor
from lazygrad.nn.module import Module


class Stateless(Module):
    """Calls `function(*tensors, **settings)`. Each setting is an attribute, which may be changed later."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        super().__init__()
        self._function, self._settings = function, tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _call(self, *tensors: Tensor) -> Any:
        return self._function(*tensors, **{name: getattr(self, name) for name in self._settings})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._settings)


class Unary(Stateless):
    def forward(self, input: Tensor) -> Any:
        return self._call(input)
