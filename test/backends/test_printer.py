"""What the WGSL printer does for compilers other than the one at hand."""

import numpy as np
import pytest

import lazygrad as lg
from lazygrad.backends.wgpu import open_variant


@pytest.mark.usefixtures("adapter")
def test_many_reductions_fit_metals_31_workgroup_variables():
    x = np.random.default_rng(0).standard_normal((256, 8), np.float32)
    tensor = lg.tensor(x, device=open_variant(subgroup=1))
    results = [tensor.argmax(0), tensor.argmin(0)]
    (kernel,) = lg.explain(*results).kernels
    assert kernel.source.count(": array<u32, ") > 31 and kernel.source.count("var<workgroup>") == 1
    lg.realize(*results)
    np.testing.assert_array_equal([each.numpy() for each in results], [x.argmax(0), x.argmin(0)])
