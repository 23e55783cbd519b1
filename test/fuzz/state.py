"""A random program as it is being written.

Each statement is run on the numpy backend at once, so that the next can be chosen to suit the shapes, dtypes and
values. Rounding must not cause false alarms, so ops with jumps (comparisons, argmax, casts) get only *exact*
operands: small multiples of 1/4 that every implementation computes without error.
"""

import math
import random
from dataclasses import dataclass, field

import numpy as np

import lazygrad as lg
from fuzz import running

SMALL_SIZES = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16)
# On both sides of the vector width, of subgroups, of tiles and of a split reduction.
LARGE_SIZES = (17, 31, 32, 33, 64, 65, 96, 128, 130, 256, 257, 1000, 1024, 4100)
MAX_ELEMENTS = 60_000
MAX_VALUE = 32


class UnsuitableError(Exception):
    """The statement that was drawn does not fit the variables there are."""


class StatementError(Exception):
    """lazygrad raised on a valid statement. The program ends there, and running it shows the fault."""


@dataclass
class Storage:
    """What a tensor shares with its views."""

    exact: bool
    saved: bool = False  # autograd may need it, so PyTorch would refuse a write


@dataclass(eq=False)
class Variable:
    name: str
    tensor: lg.Tensor
    storage: Storage
    writable: bool = True
    contiguous: bool = False  # known to be so in PyTorch, where that decides what `view` accepts

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return tuple(self.tensor.shape)

    @property
    def dtype(self):
        return running.dtype_name(self.tensor)

    @property
    def kind(self):
        return {"float32": "float", "float16": "half", "bfloat16": "half", "bool": "bool"}.get(self.dtype, "int")

    @property
    def values(self):
        return running.values(self.tensor)

    @property
    def exact(self):
        values = self.values
        return self.storage.exact and (values * 4 % 1 == 0).all() and (np.abs(values) <= MAX_VALUE).all()


@dataclass
class Function:
    """A function under `jit`, of one tensor like `argument`."""

    name: str
    argument: Variable
    closes_over: list = field(default_factory=list)
    writes: Variable | None = None


class Program(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.statements, self.variables, self.functions = [], [], []
        self.scope = running.scope(lg, lambda tensor: None)
        self.used = []  # the operands of the statement in hand
        self.leaf_share = self.pick(0, 0.25, 0.8)  # of the float inputs, those that require a gradient
        # PyTorch promotes uint8 with int8 to a dtype that we lack, so a program has only one of them.
        self.dtypes = ("float32",) * 6 + ("int32", "int64", "bool", "float16", "bfloat16", self.pick("uint8", "int8"))

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def require(self, condition):
        if not condition:
            raise UnsuitableError

    def emit(self, statement):
        self.statements.append(statement)
        try:
            exec(statement, self.scope)
        except Exception as error:
            raise StatementError from error

    def new_name(self, prefix="v"):
        return f"{prefix}{len(self.statements)}"

    def size(self):
        return self.choice(LARGE_SIZES if self.chance(0.3) else SMALL_SIZES)

    def fits(self, *shapes):
        return all(math.prod(shape) <= MAX_ELEMENTS and len(shape) <= 5 for shape in shapes)

    def shape(self, rank=None):
        rank = self.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4) if rank is None else rank
        while not self.fits(shape := tuple(self.size() for _ in range(rank))):
            pass
        return shape

    def assign(self, expression, storage, **flags):
        name = self.new_name()
        self.emit(f"{name} = {expression}")
        self.variables.append(variable := Variable(name, self.scope[name], storage, **flags))
        if variable.tensor.requires_grad:
            for each in (variable, *self.used):
                each.storage.saved = True
        return variable

    def result(self, expression, exact=True):
        """Assigns a new tensor. `exact` says whether the op gives exact results from exact operands."""
        variable = self.assign(expression, Storage(exact and all(operand.exact for operand in self.used)))
        self.tame(variable)
        return variable

    def view(self, expression, base, overlaps=False, contiguous=False):
        return self.assign(expression, base.storage, writable=base.writable and not overlaps, contiguous=contiguous)

    def tame(self, variable):
        """Replaces a tensor whose values have grown large, before errors grow with them."""
        largest = np.abs(variable.values).max(initial=0)
        if largest > MAX_VALUE:
            if self.chance(0.3):
                self.emit(f"read({variable})")
            shrink = "% 11" if variable.kind == "int" else f"* 2.0 ** -{math.ceil(math.log2(min(largest, 1e30) / 4))}"
            self.assign(f"{variable} {shrink}", Storage(variable.storage.exact))
            self.drop(variable)

    def drop(self, variable):
        if variable in self.variables:
            self.variables.remove(variable)
            self.functions = [f for f in self.functions if variable not in (f.argument, *f.closes_over)]
            self.emit(f"del {variable}")

    def data(self, shape, dtype=None, gradient=True):
        """A new input, which may be a transposed or an offset view of its memory."""
        self.require(self.fits(shape))
        dtype, seed = dtype or self.choice(self.dtypes), self.randrange(1000)
        make = lambda shape: f"data({shape}, {dtype!r}, {seed})"  # noqa: E731
        used, self.used = self.used, []
        if dtype == "float32" and gradient and self.chance(self.leaf_share):
            variable = self.assign(f"{make(shape)}.requires_grad_()", Storage(True), contiguous=True)
        elif len(shape) > 1 and self.chance(0.25):
            variable = self.assign(f"{make((*shape[:-2], shape[-1], shape[-2]))}.transpose(-1, -2)", Storage(True))
        elif shape and self.chance(0.15):
            skip = self.pick(1, 2, 4)
            variable = self.assign(f"{make((*shape[:-1], shape[-1] + skip))}[..., {skip}:]", Storage(True))
        else:
            variable = self.assign(make(shape), Storage(True), contiguous=True)
        self.used = used
        return variable

    def _candidates(self, kinds, exact, gradient, test):
        return [
            variable
            for variable in self.variables
            if variable.kind in kinds.split()
            and test(variable)
            and (gradient or not variable.tensor.requires_grad)
            and (variable.exact or not (exact or variable.kind == "half"))
        ]

    def _use(self, variable):
        self.used.append(variable)
        return variable

    def operand(self, kinds="float half int bool", rank=0, exact=False, gradient=True, test=lambda variable: True):
        """A variable with elements and at least `rank` axes. Recent ones are likelier, which makes chains."""
        suits = lambda v: len(v.shape) >= rank and 0 not in v.shape and test(v)  # noqa: E731
        candidates = self._candidates(kinds, exact, gradient, suits)
        self.require(candidates)
        return self._use(candidates[-1] if self.chance(0.6) else self.choice(candidates))

    def shaped(self, shape, dtype, exact=False, gradient=True):
        """A variable of this shape and dtype."""
        test = lambda variable: (variable.shape, variable.dtype) == (shape, dtype)  # noqa: E731
        candidates = self._candidates("float half int bool", exact, gradient, test)
        old = candidates and self.chance(0.7)
        return self._use(self.choice(candidates) if old else self.data(shape, dtype, gradient))

    def partner(self, shape, dtype, **options):
        """A variable that broadcasts to `shape`."""
        if self.chance(0.5):
            shape = tuple(1 if self.chance(0.3) else size for size in shape[self.randint(0, len(shape)) :])
        return self.shaped(shape, dtype, **options)

    def axis(self, variable):
        return self.randrange(len(variable.shape))

    def index(self, shape, size):
        """An expression for indices below `size`, either from the host or computed on the device."""
        return f"index({shape}, {size}, {self.randrange(1000)})" + (f".add(1).remainder({size})" * self.chance(0.5))

    def basic_index(self, shape):
        """An expression such as `[1:9:2, 3, None]`."""
        parts = []
        for size in shape[: self.randint(1, len(shape))]:
            start = self.pick(0, self.randrange(size), self.randrange(size) // 4 * 4)
            stop = self.pick(size, self.randint(start + 1, size), min(size, start + 4 * self.randint(1, 8)))
            span = f"{start}:{start if self.chance(0.02) else stop}"
            parts.append(self.pick(":", span, span, f"{span}:{self.randint(2, 3)}", str(self.randrange(-size, size))))
        if self.chance(0.1):
            parts.insert(self.randint(0, len(parts)), "None")
        return f"[{', '.join(parts)}]"
