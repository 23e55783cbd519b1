"""einops takes our tensors, and does with them what it does with PyTorch's."""

import copy
import subprocess
import sys

import pytest
from support.against_torch import check, table

import lazygrad as lg
from lazygrad.nn.einops import Rearrange, Reduce

CALLS = table("""
E.rearrange(d, "b (g c) h w -> (b w) g (h c)", g=2), E.rearrange([a, b], "n h w -> h (n w)")
E.repeat(a, "h w -> (r h) w c", r=2, c=3), E.einsum(c, w, "b i k, j k -> b j i"), E.parse_shape(c, "b _ w")["w"]
[E.reduce(d, "b c h w -> c w", how) for how in ("sum", "mean", "max", "min", "prod")], E.reduce(m, "h w -> h", "any")
packed, shapes = E.pack([c, a[:2]], "b * w"); packed, E.unpack(packed * 2, shapes, "b * w")
""")


@pytest.mark.parametrize("snippet", CALLS)
def test_functions(torch, snippet):
    assert check(torch, f"import einops as E; {snippet}")


def test_layers_work_under_jit():
    model = lg.nn.Sequential(Rearrange("(h w) -> w h", h=2), Reduce("w h -> h", "sum"))
    call = lg.jit(copy.deepcopy(model))
    assert [call(lg.arange(4.0) * n).tolist() for n in range(3)] == [[0, 0], [1, 5], [2, 10]]


@pytest.mark.long
def test_einops_may_be_imported_first():
    code = "import einops, lazygrad as lg; print(einops.reduce(lg.ones(3, device='numpy'), 'n ->', 'sum').item())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "3.0\n"
