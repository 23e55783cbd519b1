"""Writing a random program. `generate(seed)` gives the same one on every machine."""

import contextlib
import warnings

import lazygrad as lg
from fuzz import resizing
from fuzz.flavours import FIRST_RESIZED, KINDS, flavour_of
from fuzz.kinds import (  # noqa: F401 - they fill KINDS
    elementwise,
    extremes,
    few_rows,
    functions,
    recordings,
    skeletons,
    wide,
    writes,
)
from fuzz.program import Program, StatementError, UnsuitableError

# Rows and columns long enough to be split, and tensors that lend their buffers to other values.
LARGE_SHAPES = ((140_001,), (270_000,), (2, 135_000), (9000, 32), (8201, 33), (520, 512), (17_000, 16), (3, 9001, 8))


def _add_statement(p):
    p.begin_statement()
    own = p.chance(p.flavour.own_share)
    weights = [weight * flavours.count(p.flavour.name) if own else weight for _, weight, flavours in KINDS]
    p.choices(KINDS, weights)[0][0](p)
    latest = p.variables[-1:]
    tests_skeletons = p.flavour.name in ("skeletons", "halves")
    if tests_skeletons and p.used and latest and latest[0].tensor.requires_grad and p.chance(0.7):
        p.backward(latest[0])
    # What the program no longer names may be fused away, or overwritten.
    needed = p.leaves + [each for function in p.functions for each in function.state] + latest
    for variable in p.used:
        if variable not in needed and p.chance(0.5):
            p.drop(variable)


def generate(seed):
    """The statements of a program. It leaves numpy as the default device."""
    lg.set_default_device("numpy")
    if seed < FIRST_RESIZED:
        return _write(Program(seed, flavour_of(seed)))
    return [*resizing.preamble(seed), *(line for p in resizing.rounds(seed, flavour_of(seed)) for line in _write(p))]


def _write(p):
    with contextlib.suppress(StatementError, UnsuitableError), warnings.catch_warnings(action="ignore"):
        is_large = p.flavour.name == "large"
        p.data(tuple(map(p.resized, p.choice(LARGE_SHAPES))) if is_large else p.shape(p.randint(1, 3)), "float32")
        length = p.randint(8, p.flavour.longest)
        while len(p.statements) < length:
            with contextlib.suppress(UnsuitableError):
                _add_statement(p)
        p.begin_statement()
        with contextlib.suppress(UnsuitableError):
            functions.backward(p)
        if p.chance(0.5):
            p.realize(p.variables)
        for variable in p.sample(p.variables, len(p.variables)):
            p.read(variable)
    return p.statements
