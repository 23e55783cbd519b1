"""PyTorch's speed hints, which change no result and are ignored."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any, TypeVar

__all__ = [
    "channels_last", "compile", "contiguous_format", "preserve_format", "set_float32_matmul_precision",
    "use_deterministic_algorithms",
]  # fmt: skip


Model = TypeVar("Model", bound=Callable[..., Any])


# Values for `memory_format`, a speed hint that is ignored.
channels_last, contiguous_format, preserve_format = "channels_last", "contiguous_format", "preserve_format"


@typing.overload
def compile(model: Model, **options: Any) -> Model: ...


@typing.overload
def compile(model: None = None, **options: Any) -> Callable[[Model], Model]: ...


def compile(model: Any = None, **options: Any) -> Any:
    """The model itself. It is a speed hint, and is ignored: every graph is fused. `jit` also skips the Python."""
    return compile if model is None else model


def set_float32_matmul_precision(precision: str) -> None:
    """A speed hint, which is ignored: float32 products are always computed in float32."""


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A hint, which is ignored: no kernel adds in an order that varies from run to run."""
