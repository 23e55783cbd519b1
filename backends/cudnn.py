"""The switches of `torch.backends.cudnn`. They are speed hints, and are ignored: lazygrad does not use cuDNN."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "flags", "is_available", "version"]

allow_tf32, benchmark, deterministic, enabled = True, False, False, True


def flags(*values: object, **switches: object) -> AbstractContextManager[None]:
    """A `with` block that does nothing. These switches are speed hints, and are ignored."""
    return nullcontext()


def is_available() -> bool:
    """Always False: lazygrad does not use cuDNN."""
    return False


def version() -> None:
    """Always None."""


def __dir__() -> list[str]:
    return __all__
