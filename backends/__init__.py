"""Memory, source printing and launching for each kind of device. Unstable: it may change in any release."""


def __getattr__(name: str) -> object:
    advice = ": PyTorch's switches do not apply, so drop that line; get_default_device() is the best device"
    ported = name in ("cuda", "cudnn", "mps")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice if ported else ''}")
