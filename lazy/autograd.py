"""Gradients, with the names and arguments of `torch.autograd`."""

from lazygrad.frontend.autograd import *  # noqa: F403
from lazygrad.frontend.autograd import __all__ as __all__
from lazygrad.frontend.basics import missing as _missing


def __getattr__(name: str) -> object:
    raise AttributeError(_missing(name, __name__))
