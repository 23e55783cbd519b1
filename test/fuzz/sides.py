"""What a random program is run on, and what each is compared with."""

import importlib
from unittest import mock

import lazygrad as lg
from fuzz import resizing, running
from fuzz.fences import fence
from fuzz.flavours import FIRST_RESIZED, flavour_of
from fuzz.running import Side
from fuzz.statements import generate
from lazygrad.backends.wgpu import open_variant
from lazygrad.schedule import template

NUMPY = Side(lg, "numpy", "'numpy'")
BINDING_SIZE = "max-storage-buffer-binding-size"
VARIANTS = {
    "browser": {"limits": "browser"},
    "checked": {"trusted": False},
    "segments": {"limits": {BINDING_SIZE: 1 << 16}},  # larger tensors are bound in pieces
    "hardware": {"unroll": True, "units": 128},  # the kernels of a large GPU, on whatever adapter there is
    "crowded": {"unroll": True, "units": 1},  # those that it gets for far larger tensors than these
}
FENCED = {"units": 16}  # a device of its own, whose kernels test every load and store


def side_named(name, seed):
    """`name` is a variant of wgpu, "fenced", or a device."""
    if name == "fenced":
        return Side(
            lg, fence(open_variant(**FENCED)), f"__import__('fuzz.fences').fences.fence(open_variant(**{FENCED}))"
        )
    if name not in VARIANTS:
        return Side(lg, name, repr(name))
    options = VARIANTS[name]
    if name == "segments" and flavour_of(seed).name == "large":
        options = {"limits": {BINDING_SIZE: 1 << 19}}  # or one kernel would need more bindings than there are
    arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return Side(lg, open_variant(**options), f"open_variant({arguments})")


def check(name, seed):
    """A script that shows a fault in one program, or None. PyTorch checks numpy, and numpy checks every other side."""
    reference = NUMPY
    if name == "numpy":
        # Against float64, PyTorch's sums of 17,000 to 270,000 terms were seen to be off by up to 5e-5.
        reference = Side(importlib.import_module("torch"), error=2e-4 * (flavour_of(seed).name == "large"))
    statements = generate(seed)
    if name == "numpy" and seed >= FIRST_RESIZED:  # PyTorch has no plans to set up
        del statements[: len(resizing.preamble(seed))]
    with mock.patch.object(template, "LIGHT_WORK", template.LIGHT_WORK):  # which a resized program may change
        return running.failure(statements, side_named(name, seed), reference)


def seed_range(text):
    """The seeds that START:STOP, or a single number, stands for."""
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))
