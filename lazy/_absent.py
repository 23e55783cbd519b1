"""What to say about the names that PyTorch has and lazygrad lacks, whether they are read or imported."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any

from lazygrad.tensor.promotion import NO_COMPLEX

_DEVICE = "To use what only PyTorch has, run PyTorch itself on lazygrad.torch_device()"
_INSTEAD = {
    **dict.fromkeys(("cdouble", "cfloat", "complex", "complex32", "complex64", "complex128"), NO_COMPLEX),
    **dict.fromkeys(("fft", "polar", "view_as_complex", "view_as_real"), NO_COMPLEX),
    **dict.fromkeys(("int16", "short", "uint16"), "there are no 16-bit integers: use int32"),
    "mps": "get_default_device() is the best device",
    **dict.fromkeys(
        ("cholesky", "det", "eig", "eigh", "inv", "inverse", "lstsq", "pinv", "qr", "solve", "svd"),
        "there are no matrix factorizations: use numpy.linalg on the host",
    ),
    **dict.fromkeys(("max_memory_allocated", "memory_allocated"), "use bytes_peak or bytes_live of lazygrad.stats()"),
    **dict.fromkeys(("DataParallel", "SyncBatchNorm"), "for data parallelism use nn.parallel.DistributedDataParallel"),
    "Final": "use typing.Final",
    "trace": "lazygrad.jit records a function",
    "multiprocessing": "start the ranks with mpiexec",
    "EmbeddingBag": "use Embedding, then sum or mean",
    "set_default_dtype": "the default is always float32: pass dtype=, or use Module.to",
}
_TENSOR_MEMBERS = """
    H addbmm addmv addr adjoint aminmax angle apply_ as_strided cauchy_ cdouble cfloat cholesky coalesce conj corrcoef
    cov cross data_ptr deg2rad det diagflat digamma dist erfc fliplr flipud float_power fmax fmin gcd geometric_
    get_device heaviside histogram hsplit hypot i0 imag index_reduce index_reduce_ inner inverse is_meta is_mps
    is_pinned is_quantized is_signed is_sparse kron kthvalue layout lcm ldexp lgamma log_normal_ logaddexp2 logdet mH
    matrix_exp matrix_power mode msort nanmedian nanquantile new_empty_strided pinverse put_ qr rad2deg real
    record_stream register_post_accumulate_grad_hook renorm renorm_ resize_ resize_as_ rot90 select_scatter set_ sgn
    share_memory_ short sinc slice_scatter slogdet split_with_sizes stft storage storage_offset svd to_dense to_sparse
    unique_consecutive untyped_storage vdot vsplit xlogy
"""


def advice(name: str) -> str:
    """The end of a message that says that `name` is missing."""
    if name.startswith("__"):
        return ""
    return f": {_INSTEAD[name]}. {_DEVICE}" if name in _INSTEAD else f". {_DEVICE}"


def missing(name: str, module: str = "lazygrad") -> str:
    return f"module {module!r} has no attribute {name!r}{advice(name)}"


def lookup(module: str, public_name: str | None = None) -> Callable[[str], Any]:
    """The `__getattr__` of a public module.

    `from module import name` drops an AttributeError's message. But in a package it goes on to look for a submodule,
    which brings it to `Finder`. So this makes the module a package.
    """
    vars(sys.modules[module]).setdefault("__path__", [])

    def refuse(name: str) -> Any:
        raise AttributeError(missing(name, public_name or module))

    return refuse


class _AbsentMember:
    """One of the better known members of PyTorch's tensors. A `__getattr__` would slow every other attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        later_bases = super(AbsentMembers, owner if instance is None else instance)
        if hasattr(later_bases, self.name):  # a user's mixin has it
            return getattr(later_bases, self.name)
        subject = f"type object {owner.__name__!r}" if instance is None else f"{owner.__name__!r} object"
        raise AttributeError(f"{subject} has no attribute {self.name!r}{advice(self.name)}")


class _Unlisted(type):
    """`dir` lists what each base's `__dict__` shows, and whatever it lists must be there to read."""

    @property  # type: ignore[misc]
    def __dict__(cls) -> dict[str, Any]:  # type: ignore[override]
        return {}


class AbsentMembers(metaclass=_Unlisted):
    __slots__ = ()


def _present(self: object) -> list[str]:
    """A release has had this method, so it stays."""
    return list(object.__dir__(self))


def explain_absent_members(cls: type) -> None:
    """The base is added afterwards, so that `cls` does not get its metaclass, which would clash with a user's."""
    for name in _TENSOR_MEMBERS.split():
        setattr(AbsentMembers, name, _AbsentMember(name))
    cls.__bases__ = (AbsentMembers,)
    cls.__dir__ = _present  # type: ignore[method-assign, assignment]


def _import_steps() -> set[str]:
    """The functions of the import system that have led to the caller."""
    frames = [frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), 8)]
    inside = itertools.takewhile(lambda frame: "importlib._bootstrap" in frame.f_code.co_filename, frames)
    return {frame.f_code.co_name for frame in inside}


class Finder(MetaPathFinder):
    """Python asks it after its own finders, so only for what does not exist."""

    def find_spec(self, fullname: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        module, _, name = fullname.rpartition(".")
        if module.partition(".")[0] != "lazygrad" or name.startswith("_"):
            return None
        steps = _import_steps()
        if "_find_and_load" not in steps:
            return None  # a program only asks whether it exists, as with `importlib.util.find_spec`
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)) is not None:
                return spec
        # With the module's name attached, `from ... import` would drop this error.
        attached = None if "_handle_fromlist" in steps else fullname
        raise ModuleNotFoundError(f"cannot import {name!r} from {module!r}{advice(name)}", name=attached)
