"""The switches of `torch.backends.cuda`. They are speed hints, and are ignored."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace

matmul = SimpleNamespace(
    allow_tf32=False,
    allow_bf16_reduced_precision_reduction=True,
    allow_fp16_reduced_precision_reduction=True,
    fp32_precision="none",
)


def enable_flash_sdp(enabled: bool) -> None:
    """A speed hint, which is ignored: the scheduler chooses attention's kernel."""


enable_cudnn_sdp = enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp


def flash_sdp_enabled() -> bool:
    """Always True: no kind of attention is ever switched off."""
    return True


cudnn_sdp_enabled = math_sdp_enabled = mem_efficient_sdp_enabled = flash_sdp_enabled


def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True, enable_cudnn: bool = True
) -> AbstractContextManager[None]:
    """A `with` block that does nothing: the scheduler chooses attention's kernel."""
    return nullcontext()
