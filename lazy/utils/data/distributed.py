"""The sampler for several ranks, where `torch.utils.data.distributed` has it."""

from lazygrad import _absent
from lazygrad.nn._data import DistributedSampler

__all__ = ["DistributedSampler"]

__getattr__ = _absent.lookup(__name__)
