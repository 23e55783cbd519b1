"""PyTorch's own samples of its ops: none is silently wrong, and its core ops need no CPU.

`--slow` takes every sample of each op.
"""

import pytest
import torch
from torch._decomp import decomposition_table
from torch_device.op_samples import ON_CPU, ON_DEVICE, RAISES, WRONG, check, name_of, op_db

import lazygrad as lg

PARTS = 4
# Sparse tensors, an in-place op that grows its operand, and the gradient for an empty index of the wrong rank.
MAY_RAISE = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse", "addbmm", "gather"}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 6), (torch.bfloat16, 1), (torch.int64, 1)], ids=str)
def test_samples(dtype, most, part, pytestconfig):
    most = None if pytestconfig.getoption("--slow") else most
    outcomes = [(name_of(op), *each) for op in op_db[part::PARTS] for each in check(op, dtype, most)]
    faults = [
        (name, why, sample.summary())
        for name, outcome, why, sample in outcomes
        if outcome == WRONG or (outcome == RAISES and name not in MAY_RAISE)
    ]
    assert not faults
    assert sum(outcome == ON_CPU for _, outcome, _, _ in outcomes) < len(outcomes) / 2


@pytest.mark.parametrize("name", ["grid_sampler_3d", "linalg.solve_triangular"])
def test_ops_beyond_the_core_that_need_no_cpu(name):
    [op] = [op for op in op_db if op.name == name]
    assert {outcome for outcome, _, _ in check(op, torch.float32, 8)} == {ON_DEVICE}


def test_a_wrong_kernel_is_caught(monkeypatch):
    monkeypatch.setattr(lg.Tensor, "square", lambda x: x * x * 1.01)  # in the gradient of tanh
    [tanh] = [op for op in op_db if op.name == "tanh"]
    assert WRONG in [outcome for outcome, _, _ in check(tanh, torch.float32)]


def test_every_core_op_has_a_kernel_or_a_decomposition():
    def has(op, key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = [
        getattr(getattr(torch.ops.aten, name.partition(".")[0]), name.partition(".")[2] or "default") for name in names
    ]
    core = [op for op in ops if torch.Tag.core in op.tags]
    keys = ("PrivateUse1", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
    lacking = {op.name() for op in core if op not in decomposition_table and not any(has(op, key) for key in keys)}
    assert len(core) > 150 and lacking <= {"aten::_fft_r2c", "aten::_fft_c2r"}  # these need complex numbers
