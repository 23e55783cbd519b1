"""tinygrad's WebGPU backend as a further peer, where it is installed: `pip install tinygrad dawn-python`."""

import functools
import importlib.util
import os
import platform
import warnings
from pathlib import Path

from benchmarks.timing import Runner

DEVICE = "WEBGPU"


@functools.cache
def load():
    """The tinygrad module, or None."""
    if importlib.util.find_spec("tinygrad") is None:
        return None
    if dawn := importlib.util.find_spec("pydawn"):
        suffix = ".dylib" if platform.system() == "Darwin" else ".so"
        library = Path(dawn.origin).parent / "lib" / f"libwebgpu_dawn_{platform.machine()}{suffix}"
        if library.exists():
            os.environ.setdefault("WEBGPU_PATH", str(library))
    tinygrad = importlib.import_module("tinygrad")
    try:
        tinygrad.Device[DEVICE]
    except Exception as error:
        warnings.warn(f"tinygrad is installed, but its WebGPU backend does not start: {error}", stacklevel=1)
        return None
    return tinygrad


def runners(function, operands):
    """A runner of `function` on copies of PyTorch's `operands`, in a list that is empty without tinygrad."""
    tinygrad = load()
    if tinygrad is None:
        return []
    inputs = [tinygrad.Tensor(operand.cpu().numpy(), device=DEVICE).realize() for operand in operands]
    jitted = tinygrad.TinyJit(lambda *tensors: function(*tensors).realize())
    return [Runner("tinygrad", lambda: jitted(*inputs), tinygrad.Device[DEVICE].synchronize, warm_ups=3)]
