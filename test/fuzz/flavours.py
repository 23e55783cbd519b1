"""Flavours of random program. Each statement in `kinds/` has a weight, and names the flavours that favour it."""

from typing import NamedTuple

KINDS = []


def kind(weight, *flavours):
    """Registers a function that adds statements to a program. A flavour named twice doubles its weight there."""

    def register(function):
        KINDS.append((function, weight, flavours))
        return function

    return register


class Flavour(NamedTuple):
    """What a program is mostly made of. Faults need several things to meet, which an even mix makes rare."""

    name: str
    own_share: float = 0.85  # of the statements, those that are drawn from the kinds that name this flavour
    longest: int = 30
    leaf_shares: tuple = (0, 0.25, 0.8)  # choices for the share of float inputs that require a gradient
    few_sizes: bool = False  # so that shapes often coincide, and kernels can merge
    non_finite: bool = False  # inputs hold inf, NaN and -0.0, and every operand is exact
    max_elements: int = 70_000
    dtype: str | None = None  # of every new product, convolution and attention


FLAVOURS = (
    Flavour("mixed", own_share=0, longest=70),
    Flavour("writes", few_sizes=True, leaf_shares=(0,)),
    Flavour("gradients", leaf_shares=(0.8,)),
    Flavour("functions", few_sizes=True, leaf_shares=(0,), longest=50),
    Flavour("non-finite", own_share=1, leaf_shares=(0,), non_finite=True),
    Flavour("skeletons", leaf_shares=(0, 0.7, 1), longest=24),
    Flavour("writes", few_sizes=True, leaf_shares=(0, 0, 0.25), longest=60),
    Flavour("recordings", own_share=0.6, few_sizes=True, leaf_shares=(0.3, 0.8), longest=50),
    Flavour("large", own_share=1, longest=14, max_elements=300_000),
    Flavour("decoding", own_share=0.7, leaf_shares=(0, 0, 0.5)),
)
# For tensor cores, which the others seldom reach. It has all the seeds from FIRST_OF_HALVES to FIRST_RESIZED.
HALVES = Flavour("halves", own_share=0.6, leaf_shares=(0, 0.7, 1), longest=16, dtype="float16")
FIRST_OF_HALVES = 1_000_000
FIRST_RESIZED = 2_000_000  # from here on come short programs of every flavour, which run again at other sizes


def flavour_of(seed):
    if seed >= FIRST_RESIZED:
        return (*FLAVOURS, HALVES)[seed % (len(FLAVOURS) + 1)]._replace(longest=14)
    return HALVES if seed >= FIRST_OF_HALVES else FLAVOURS[seed % len(FLAVOURS)]
