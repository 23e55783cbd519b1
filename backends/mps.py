"""How scripts ask for Apple's GPU, as with `torch.backends.mps`. Here that GPU is a "wgpu" device."""

__all__ = ["is_available", "is_built"]


def is_available() -> bool:
    """Always False: Apple's GPU is a "wgpu" device, and is the default one."""
    return False


is_built = is_available


def __dir__() -> list[str]:
    return __all__
