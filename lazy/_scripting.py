"""TorchScript's decorators, which are speed hints and are ignored. They are attributes of `jit`."""

from __future__ import annotations

from typing import Any, TypeVar

from lazygrad import _absent

__all__ = ["annotate", "export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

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


def annotate(the_type: object, the_value: Given) -> Given:
    """The value itself."""
    return the_value


def is_scripting() -> bool:
    """Always False: a function runs as the Python that it is."""
    return False


is_tracing = is_scripting


__getattr__ = _absent.lookup(__name__, "lazygrad.jit")


def __dir__() -> list[str]:
    return __all__
