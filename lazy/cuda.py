"""What scripts call to ask for a CUDA device, as with `torch.cuda`."""

from lazygrad.frontend.basics import missing as _missing
from lazygrad.frontend.cuda import *  # noqa: F403
from lazygrad.frontend.cuda import __all__ as __all__


def __getattr__(name: str) -> object:
    raise AttributeError(_missing(name, __name__))
