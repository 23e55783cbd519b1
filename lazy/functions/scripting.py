"""TorchScript's decorators, which are speed hints and are ignored. They are attributes of `jit`."""

from __future__ import annotations

from typing import Any, TypeVar

__all__ = ["export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

Given = TypeVar("Given")


def script(obj: Given, optimize: bool | None = None, *, example_inputs: object = None) -> Given:
    """The function, class or module itself. It is a speed hint, and is ignored: every graph is fused."""
    return obj


def export(fn: Given) -> Given:
    """The function itself."""
    return fn


unused = export


def ignore(drop: Any = False, **options: Any) -> Any:
    """A decorator, with or without arguments, that gives the function itself."""
    return drop if callable(drop) else export


def is_scripting() -> bool:
    """Always False: a function runs as the Python that it is."""
    return False


is_tracing = is_scripting


def __dir__() -> list[str]:
    return __all__
