"""Mixed precision, with the names and arguments of `torch.amp`."""

from lazygrad.frontend.amp import *  # noqa: F403
from lazygrad.frontend.amp import __all__ as __all__
from lazygrad.frontend.basics import missing as _missing


def __getattr__(name: str) -> object:
    raise AttributeError(_missing(name, __name__))
