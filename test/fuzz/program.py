"""A random program as it is being written.

Each statement is run on the numpy backend at once, so that the next can be chosen to suit the shapes, dtypes and
values.
"""

import math
import random

import numpy as np

import lazygrad as lg
from fuzz import names
from fuzz.variables import MAX_VALUE, Storage, Variable

SMALL_SIZES = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16)
# On both sides of the vector width, of subgroups, of tiles and of a split reduction.
LARGE_SIZES = (17, 31, 32, 33, 64, 65, 96, 128, 130, 256, 257, 1000, 1024, 4100)
ANY_KIND = "float half int bool"
EXACT_SUMS = 1 << 16  # up to here, float32 adds products of exact values without rounding, with room to spare


class UnsuitableError(Exception):
    """The statement that was drawn does not fit the variables there are."""


class StatementError(Exception):
    """lazygrad raised on a valid statement. The program ends there, and running it shows the fault."""


class Program(random.Random):
    def __init__(self, seed, flavour):
        super().__init__(seed)
        self.flavour = flavour
        self.statements, self.variables, self.functions = [], [], []
        self.scope = names.scope(lg, lambda tensor, exact: None, dropout=0.5)
        self.used = []  # the operands of the statement in hand
        self.leaf_share = self.choice(flavour.leaf_shares)
        self.sizes = [self.choice(SMALL_SIZES), self.choice(SMALL_SIZES), self.pick(4, 12, 20, 33, 64, 68, 130)]
        # PyTorch promotes uint8 with int8 to a dtype that we lack, so a program has only one of them.
        self.dtypes = ("float32",) * 6 + ("int32", "int64", "bool", "float16", "bfloat16", self.pick("uint8", "int8"))
        self.dtypes += ("float64",) * self.pick(0, 0, 1, 6)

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

    def begin_statement(self):
        self.used = []

    def resized(self, size):
        """What stands for a size that was drawn. It is another only where a program runs again at other sizes."""
        return size

    def size(self):
        if self.flavour.few_sizes:
            return self.resized(self.choice(self.sizes))
        return self.resized(self.choice(LARGE_SIZES if self.chance(0.3) else SMALL_SIZES))

    def fits(self, *shapes):
        return all(math.prod(shape) <= self.flavour.max_elements and len(shape) <= 5 for shape in shapes)

    def shape(self, rank=None):
        rank = self.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4) if rank is None else rank
        shape = tuple(self.size() for _ in range(rank))
        return shape if self.fits(shape) else self.shape(rank - self.chance(0.2))

    def factors(self, size):
        """A shape with this many elements."""
        shape = []
        for _ in range(self.randint(0, 3)):
            shape.append(self.choice([each for each in range(1, min(size, 300) + 1) if size % each == 0]))
            size //= shape[-1]
        return (*shape, size)

    def shape_of(self, expression):
        return tuple(eval(expression, self.scope).shape)

    @property
    def leaves(self):
        return [variable for variable in self.variables if variable.tensor.requires_grad and variable.tensor.is_leaf]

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
        return self.tame(variable)

    def view(self, expression, base, writable=True, contiguous=False):
        return self.assign(expression, base.storage, writable=base.writable and writable, contiguous=contiguous)

    def write(self, target, statement, exact=True):
        target.storage.exact = exact and all(operand.exact for operand in (target, *self.used))
        self.emit(statement)

    def tame(self, variable):
        """Replaces a tensor whose values have grown large, before errors grow with them."""
        largest = np.abs(variable.finite_values).max(initial=0)
        if largest <= MAX_VALUE or variable not in self.variables:
            return variable
        variable.storage.exact &= bool(largest < EXACT_SUMS or variable.kind == "int")
        if self.chance(0.3):
            self.read(variable)
        shrink = "% 11" if variable.kind == "int" else f"* 2.0 ** -{math.ceil(math.log2(largest / 4))}"
        tamed = self.assign(f"{variable} {shrink}", Storage(variable.storage.exact))
        self.drop(variable)
        return tamed

    def drop(self, variable):
        if variable in self.variables:
            self.variables.remove(variable)
            self.functions = [function for function in self.functions if variable not in function.state]
            self.emit(f"del {variable}")

    def read(self, variable):
        self.emit(f"{'read_exactly' if variable.storage.exact else 'read'}({variable})")

    def backward(self, x):
        weights = f"data({x.shape}, 'float32', {self.randrange(1000)})"
        self.emit(f"({x} * {weights}).sum().backward(retain_graph=True)")
        if self.chance(0.3):
            self.emit(f"realize({', '.join(f'{leaf}.grad' for leaf in self.leaves if leaf.tensor.grad is not None)})")
        for leaf in self.sample(self.leaves, len(self.leaves)):  # one at a time, so a plan leaves work for the next
            if leaf.tensor.grad is not None and self.chance(0.7):
                self.emit(f"read({leaf}.grad)")

    def realize(self, variables):
        self.emit(f"realize({', '.join(str(each) for each in variables if each in self.variables)})")

    def realize_some(self, variables):
        """Often computes some of these in one plan, having dropped some of the others."""
        if self.chance(0.5):
            chosen = self.sample(variables, self.randint(1, len(variables)))
            for variable in variables:
                if variable not in chosen + self.leaves and len(self.variables) > 1 and self.chance(0.3):
                    self.drop(variable)
            self.realize(dict.fromkeys(chosen))

    def data(self, shape, dtype=None, gradient=True):
        """A new input, which may be a transposed or an offset view of its memory."""
        self.require(self.fits(shape))
        dtype, seed = dtype or self.choice(self.dtypes), self.randrange(1000)
        odd = ", non_finite=True" * (self.flavour.non_finite and "float" in dtype and self.chance(0.7))
        make = lambda shape: f"data({shape}, {dtype!r}, {seed}{odd})"  # noqa: E731
        used, self.used = self.used, []
        if dtype in ("float32", "float64") and gradient and self.chance(self.leaf_share):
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

    def _choose(self, kinds, exact, gradient, test, latest):
        """A suitable variable, or None. `latest` is the chance of taking the newest one."""
        order = self.variables[::-1] if self.chance(latest) else self.sample(self.variables, len(self.variables))
        for variable in order:
            suits = variable.kind in kinds.split() and (gradient or not variable.tensor.requires_grad)
            needs_exact = exact or variable.kind == "half" or self.flavour.non_finite
            if suits and test(variable) and (not needs_exact or variable.exact):
                return variable
        return None

    def _use(self, variable):
        self.require(variable)
        self.used.append(variable)
        return variable

    def operand(self, kinds=ANY_KIND, rank=0, exact=False, gradient=True, test=lambda variable: True):
        """A variable with elements and at least `rank` axes. Recent ones are likelier, which makes chains."""
        suits = lambda v: len(v.shape) >= rank and 0 not in v.shape and test(v)  # noqa: E731
        return self._use(self._choose(kinds, exact, gradient, suits, latest=0.6))

    def target(self, test=lambda variable: True):
        """A variable that PyTorch lets us write."""
        return self.operand(rank=1, gradient=False, test=lambda v: v.writable and not v.storage.saved and test(v))

    def shaped(self, shape, dtype, exact=False, gradient=True):
        """A variable of this shape and dtype."""
        test = lambda variable: (variable.shape, variable.dtype) == (shape, dtype)  # noqa: E731
        old = self.chance(0.7) and self._choose(ANY_KIND, exact, gradient, test, latest=0)
        return self._use(old or self.data(shape, dtype, gradient))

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

    def piece(self, expression, axis, size, length):
        """`length` of the `size` places on an axis. The compiler knows the start of a `split`, but not of a slice."""
        start = self.pick(0, size - length, self.randint(0, size - length))
        if self.chance(0.7):
            return f"{expression}.split([{start}, {length}, {size - start - length}], {axis})[1]"
        return f"{expression}.narrow({axis}, {start}, {length})"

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
