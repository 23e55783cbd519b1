"""Learning-rate schedules, with the names and arguments of `torch.optim.lr_scheduler`."""

from lazygrad import _absent
from lazygrad.nn.optim.lr_scheduler import *  # noqa: F403
from lazygrad.nn.optim.lr_scheduler import __all__ as __all__
from lazygrad.nn.optim.lr_scheduler import _LRScheduler as _LRScheduler

__getattr__ = _absent.lookup(__name__)
