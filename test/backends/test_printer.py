"""What the WGSL printer does for compilers other than the one at hand."""

import numpy as np
import pytest
from support.dry_run import dry_device

import lazygrad as lg
from lazygrad.backends.wgpu import open_variant
from lazygrad.nn import functional as F


def hides(*tensors):
    return any("zero_bits = place.z" in kernel.source for kernel in lg.explain(*tensors).kernels)


def test_only_kernels_that_could_be_simplified_hide_anything():
    lg.set_default_device(dry_device())
    x, y, w = (lg.randn(64, 64).realize().requires_grad_() for _ in range(3))
    loss = F.cross_entropy(F.gelu(F.layer_norm(x + y, (64,)) @ w, approximate="tanh") + x, lg.arange(64))
    assert not hides(loss, *lg.autograd.grad(loss, (x, y, w)), x.lerp(y, 0.1), x.softmax(1))
    assert hides((x + y) - y)
    assert hides((x * 3).softmax(1))


@pytest.mark.usefixtures("adapter")
def test_many_reductions_fit_metals_31_workgroup_variables():
    x = np.random.default_rng(0).standard_normal((256, 8), np.float32)
    tensor = lg.tensor(x, device=open_variant(subgroup=1))
    results = [tensor.argmax(0), tensor.argmin(0)]
    (kernel,) = lg.explain(*results).kernels
    assert kernel.source.count(": array<u32, ") > 31 and kernel.source.count("var<workgroup>") == 1
    lg.realize(*results)
    np.testing.assert_array_equal([each.numpy() for each in results], [x.argmax(0), x.argmin(0)])
