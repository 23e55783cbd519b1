"""Running a random program on two sides, comparing what they read, and shrinking a program on which they differ."""

import contextlib
import inspect
import time
from typing import NamedTuple

import numpy as np

import lazygrad as lg

SHRINK_SECONDS = 60
# Of the largest value read. Halves are computed from exact operands, so they too should agree closely.
TOLERANCE = 2e-4


def data(lib, shape, dtype, seed):
    numbers = np.random.default_rng(seed).integers(0 if dtype in ("uint8", "bool") else -8, 9, shape)
    numbers = numbers / 4 if "float" in dtype else numbers > 3 if dtype == "bool" else numbers
    return lib.tensor(np.asarray(numbers), dtype=getattr(lib, dtype))


def index(lib, shape, size, seed):
    return lib.tensor(np.random.default_rng(seed).integers(0, size, shape))


def scope(lib, read):
    """The names that a program uses, for lazygrad or for PyTorch."""
    return {
        "lib": lib,
        "F": lib.nn.functional,
        "data": lambda *arguments: data(lib, *arguments),
        "index": lambda *arguments: index(lib, *arguments),
        "jit": lambda function: lg.jit(function) if lib is lg else function,
        "realize": lambda *tensors: lg.realize(*tensors) if lib is lg else None,
        "read": read,
    }


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[-1]


def values(tensor):
    if isinstance(tensor, lg.Tensor):
        return tensor.numpy().astype(np.float64)
    return tensor.detach().double().numpy().copy()


class Side(NamedTuple):
    lib: object
    device: object = None
    source: str = ""  # how a script names the device

    def run(self, statements):
        """(statement number, dtype, values) of each read. A last entry of (number, exception) says that it raised."""
        reads, number = [], 0
        if self.lib is lg:
            lg.set_default_device(self.device)
        names = scope(self.lib, lambda tensor: reads.append((number, dtype_name(tensor), values(tensor))))
        for number, statement in enumerate(statements):
            try:
                exec(statement, names)
            except Exception as error:
                return [*reads, (number, error.with_traceback(None))]
        return reads


class Difference(NamedTuple):
    statement: int
    kind: str  # what a shrunk program must still show
    detail: str


class ReferenceFailedError(Exception):
    pass


def _compare(number, dtype, actual, expected_dtype, expected):
    if (dtype, actual.shape) != (expected_dtype, expected.shape):
        return Difference(number, "type", f"{dtype} {actual.shape}, expected {expected_dtype} {expected.shape}")
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if "float" in dtype else 0
    wrong = np.argwhere(~np.isclose(actual, expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True))
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    detail = (
        f"{len(wrong)} of {actual.size} differ; at {first} it is {actual[first]:.7g}, expected {expected[first]:.7g}"
    )
    return Difference(number, "values", detail)


def difference(statements, side, reference):
    """The first thing that `side` gets wrong, or None."""
    expected = reference.run(statements)
    if expected and len(expected[-1]) == 2:
        number, error = expected[-1]
        raise ReferenceFailedError(f"the reference raised {error!r} at `{statements[number]}`")
    actual = side.run(statements)
    if actual and len(actual[-1]) == 2:
        number, error = actual[-1]
        return Difference(number, type(error).__name__, f"raises {error!r}"[:300])
    found = (_compare(*ours, *theirs[1:]) for ours, theirs in zip(actual, expected, strict=True))
    return next(filter(None, found), None)


def _without(statements, number):
    """The program less one statement, and less the mentions of its result that compute nothing from it."""
    name, shorter = statements[number].split(" = ")[0], []
    for line in statements[:number] + statements[number + 1 :]:
        if line.startswith("realize("):
            shorter.append(f"realize({', '.join(each for each in line[8:-1].split(', ') if each != name)})")
        elif line != f"del {name}":
            shorter.append(line)
    return shorter


def shrink(statements, found, side, reference):
    """Leaves out statements, the last first, for as long as the same kind of difference remains."""
    statements, deadline = statements[: found.statement + 1], time.monotonic() + SHRINK_SECONDS
    length = None
    while length != len(statements):
        length = len(statements)
        for number in reversed(range(length - 1)):
            if number >= len(statements) - 1 or time.monotonic() > deadline:
                continue
            shorter = _without(statements, number)
            with contextlib.suppress(ReferenceFailedError):
                still = difference(shorter, side, reference)
                if still and still.kind == found.kind:
                    statements, found = shorter[: still.statement + 1], still
    return statements, found


def script(statements, found, side):
    """A script that shows the difference, and needs nothing from the tests."""
    body = "\n".join(statements)
    helpers = [
        inspect.getsource(helper).replace("(lib, ", "(", 1) for helper in (data, index) if helper.__name__ in body
    ]
    return "\n".join(
        [
            "import numpy as np",
            "import lazygrad as lib",
            "import lazygrad.nn.functional as F",
            *["from lazygrad.backends.wgpu import open_variant"] * ("open_variant" in side.source),
            f"lib.set_default_device({side.source})",
            "jit, realize, read = lib.jit, lib.realize, print\n",
            *helpers,
            f"{body}  # {found.detail}",
        ]
    )
