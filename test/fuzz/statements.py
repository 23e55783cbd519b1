"""Writing a random program. `generate(seed)` gives the same one on every machine.

The kinds of statement are in `kinds/`. Each has a weight, and names the flavours of program in which it is common.
"""

import contextlib
import warnings

import lazygrad as lg
from fuzz.kinds import elementwise, extremes, functions, skeletons, writes  # noqa: F401 - they fill KINDS
from fuzz.state import KINDS, Flavour, Program, StatementError, UnsuitableError

FLAVOURS = (
    Flavour("mixed", own_share=0, longest=70),
    Flavour("writes", few_sizes=True, leaf_shares=(0,)),
    Flavour("gradients", leaf_shares=(0.8,)),
    Flavour("functions", few_sizes=True, leaf_shares=(0,), longest=50),
    Flavour("non-finite", own_share=1, leaf_shares=(0,), non_finite=True),
    Flavour("skeletons", leaf_shares=(0, 0.7, 1), longest=24),
    Flavour("writes", few_sizes=True, leaf_shares=(0, 0, 0.25), longest=60),
    Flavour("large", own_share=1, longest=14, max_elements=300_000),
)
# Rows and columns long enough to be split, and tensors that lend their buffers to other values.
LARGE_SHAPES = ((140_001,), (270_000,), (2, 135_000), (9000, 32), (8201, 33), (520, 512), (17_000, 16), (3, 9001, 8))


def flavour_of(seed):
    return FLAVOURS[seed % len(FLAVOURS)]


def _add_statement(p):
    own = p.chance(p.flavour.own_share)
    weights = [weight * flavours.count(p.flavour.name) if own else weight for _, weight, flavours in KINDS]
    p.used = []
    p.choices(KINDS, weights)[0][0](p)
    latest = p.variables[-1:]
    if p.flavour.name == "skeletons" and p.used and latest and latest[0].tensor.requires_grad and p.chance(0.7):
        p.backward(latest[0])
    # What the program no longer names may be fused away, or overwritten.
    needed = p.leaves + [each for function in p.functions for each in function.state] + latest
    for variable in p.used:
        if variable not in needed and p.chance(0.5):
            p.drop(variable)


def generate(seed):
    """The statements of a program. It leaves numpy as the default device."""
    lg.set_default_device("numpy")
    p = Program(seed, flavour_of(seed))
    with contextlib.suppress(StatementError), warnings.catch_warnings(action="ignore"):
        p.data(p.choice(LARGE_SHAPES) if p.flavour.name == "large" else p.shape(p.randint(1, 3)), "float32")
        length = p.randint(8, p.flavour.longest)
        while len(p.statements) < length:
            with contextlib.suppress(UnsuitableError):
                _add_statement(p)
        p.used = []
        with contextlib.suppress(UnsuitableError):
            functions.backward(p)
        if p.chance(0.5):
            p.realize(p.variables)
        for variable in p.sample(p.variables, len(p.variables)):
            p.read(variable)
    return p.statements
