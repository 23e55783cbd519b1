"""The older names of mixed precision on CUDA, as in `torch.cuda.amp`."""

from __future__ import annotations

import lazygrad as lg
from lazygrad._absent import lookup
from lazygrad.nn.optim import grad_scaler

__all__ = ["GradScaler", "autocast"]


class autocast(lg.autocast):
    """`lazygrad.autocast("cuda")`."""

    def __init__(self, enabled: bool = True, dtype: lg.dtype = lg.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(grad_scaler.GradScaler):
    """`lazygrad.GradScaler`, without its first argument."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__("cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled)


__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
