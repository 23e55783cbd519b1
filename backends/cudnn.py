"""The switches of `torch.backends.cudnn`. They are speed hints, and are ignored: lazygrad does not use cuDNN."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace

__all__ = ["allow_tf32", "benchmark", "conv", "deterministic", "enabled", "flags", "is_available", "rnn", "version"]

allow_tf32, benchmark, deterministic, enabled = True, False, False, True
conv, rnn = SimpleNamespace(fp32_precision="tf32"), SimpleNamespace(fp32_precision="tf32")


def flags(*values: object, **switches: object) -> AbstractContextManager[None]:
    """A `with` block that does nothing. These switches are speed hints, and are ignored."""
    return nullcontext()


def is_available() -> bool:
    """Always False: lazygrad does not use cuDNN."""
    return False


def version() -> None:
    """Always None."""


def __getattr__(name: str) -> object:
    advice = "to use what only PyTorch has, run PyTorch itself on lazygrad.torch_device()"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}: {advice}")


def __dir__() -> list[str]:
    return __all__
