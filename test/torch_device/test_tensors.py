"""Tensors on the device: their data, their errors, and the ops that go to the CPU."""

import warnings

import pytest
import torch
from support.dry_run import dry_device
from torch_device.architectures import make
from torch_device.comparing import assert_close, assert_same_on_both, gradients, to, twins

import lazygrad as lg


def test_contiguous_makes_a_copy_of_a_transpose(wgpu):
    x = torch.zeros(2, 3, device=wgpu)
    x.t().contiguous().add_(1)
    assert not x.any()


def test_new_data_takes_effect(wgpu):
    parameter = torch.nn.Parameter(torch.zeros(2, device=wgpu))
    parameter.data = source = torch.ones(3, device=wgpu)
    source.add_(1)
    assert (parameter * 1).tolist() == [2, 2, 2]


def test_as_strided_sees_the_whole_storage(wgpu):
    assert torch.arange(6, device=wgpu)[2:4].as_strided((2, 2), (3, 1), 1).tolist() == [[1, 2], [4, 5]]


def test_views_of_weights_under_inference_mode():
    def run(device):
        layer = torch.nn.Linear(2, 3).to(device)
        with torch.inference_mode():
            return layer.weight.t()[1] + layer(torch.ones(2, device=device))

    assert_same_on_both(run)


def test_an_op_that_is_lacking_runs_on_the_cpu_with_one_warning(wgpu):
    x = torch.tensor([[2.0, 1.0], [1.0, 3.0]], device=wgpu)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [x.lgamma(), x.clone().lgamma_(), torch.lgamma(x, out=x.new_empty(0))]
    assert [str(each.message).split()[0] for each in caught] == ["aten::lgamma"]
    assert caught[0].filename == __file__
    assert all(result.device == wgpu and torch.equal(result.cpu(), x.cpu().lgamma()) for result in results)


def test_devices_do_not_mix_except_as_on_cuda(wgpu):
    x = torch.arange(3.0, device=wgpu)
    assert (x * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]
    for mix in (lambda: x + torch.ones(3), lambda: torch.ones(3).add_(x), lambda: torch.cat([torch.ones(1), x])):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(RuntimeError, match="same device"):
        torch.hypot(x, torch.ones(3))
    with pytest.raises(RuntimeError, match="no wgpu:1"):
        x.to("wgpu:1")


def test_a_bad_index_raises(wgpu, device):
    with pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([5], device=wgpu) + 1, torch.ones(3, 2, device=wgpu)).cpu()


def test_printing_and_the_default_device(wgpu, device):
    with wgpu, warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.tensor([1.0, 2.5], requires_grad=True)
        assert repr(x * 2) == "tensor([2., 5.], device='wgpu:0', grad_fn=<MulBackward0>)"
        assert f"{x[1]:.1f}" == "2.5"


def test_the_default_dtype_is_heeded():
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_on_both(
            lambda device: [(torch.arange(3, device=device) / 3).sin(), torch.ones(2, device=device)], 1e-12
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_memory_is_freed_with_the_last_view(wgpu):
    before = torch.wgpu.memory_allocated()
    view = torch.rand(1 << 16, device=wgpu)[5:]
    lg.realize(view)
    assert torch.wgpu.memory_allocated() >= before + (1 << 18)
    del view
    assert torch.wgpu.memory_allocated() <= before


def test_a_lazy_layer_moves_before_it_has_a_shape(wgpu):
    assert torch.nn.LazyLinear(2).to(wgpu)(torch.ones(3, device=wgpu)).shape == (2,)


def test_a_storage_moves_by_itself(wgpu):
    storage = torch.arange(3.0).untyped_storage().to(device=wgpu)
    assert torch.empty(0, device=wgpu).set_(storage).tolist() == [0, 1, 2]


def test_synchronize_computes_results_and_gradients(wgpu):
    x = torch.ones(4, device=wgpu, requires_grad=True)
    y = x.exp()
    y.square().sum().backward()
    assert lg.explain(y).kernels and lg.explain(x.grad).kernels
    torch.wgpu.synchronize()
    assert not lg.explain(y, x.grad).kernels


def test_a_large_product_starts_the_work_before_it(wgpu):
    lg.set_default_device(dry_device())
    x, weight = torch.ones(4096, 2048, device=wgpu).exp(), torch.ones(2048, 2048, device=wgpu)
    with torch.no_grad():
        for _ in range(40):
            x = x.sin()
        torch.nn.functional.linear(x, weight[:8])
        assert lg.explain(x).kernels
        torch.nn.functional.linear(x, weight)
        assert not lg.explain(x).kernels


def test_explain_and_profile(wgpu, adapter):
    lg.set_default_device("wgpu")
    x = torch.ones(8, 8).to(wgpu)
    total = (x * x + 1).sum()
    assert len(lg.explain(total).kernels) == 1
    with lg.profile(wgpu) as profile:
        assert total.item() == 128
    assert len(profile.kernels) == 1


def test_torch_compile_works_and_says_to_use_jit(wgpu):
    model, inputs = make("gpt2")
    model, moved = twins(model)
    with pytest.warns(UserWarning, match=r"use lazygrad\.jit"):
        actual = torch.compile(moved)(**to(wgpu, inputs)).logits
    expected = model(**inputs).logits
    assert_close(actual, expected)
    for logits in (actual, expected):
        logits.square().mean().backward()
    assert_close(gradients(moved), gradients(model))


@pytest.mark.parametrize("dtype", [None, torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64])
def test_filled_tensors(dtype):
    def run(device):
        like = torch.arange(2, device=device)
        made = [torch.full((2, 3), value, dtype=dtype, device=device) for value in (True, 7, 0.1)]
        made += [make((2, 3), dtype=dtype, device=device) for make in (torch.ones, torch.zeros)]
        made += [like.new_full((2, 3), 2.5, dtype=dtype), like.new_ones((2, 3), dtype=dtype), like.new_zeros((2, 3))]
        for each in made:
            each[0, 1] = 0  # its elements must not be one
        return made, [each.stride() for each in made], like.new_ones(1, device="cpu").is_cpu

    assert_same_on_both(run, 0)


def test_filled_tensors_refuse_what_the_cpu_does(wgpu):
    with pytest.raises(RuntimeError, match="overflow"):
        torch.full((2,), 300, dtype=torch.int8, device=wgpu)
    with pytest.raises(RuntimeError, match="cannot make a tensor"):
        torch.ones(-1, device=wgpu)


@pytest.mark.parametrize("wrap", [lambda function: function, lg.jit], ids=["plain", "jit"])
def test_a_rotary_embedding_in_complex_numbers_stays_on_the_device(wrap):
    def rotated(x, angles):
        x = x.clone().requires_grad_()
        turns = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.view(2, 3, 2, 2)).transpose(0, 1)
        result = (pairs * turns[:, None] + turns[0].conj() + turns[1].conj_physical()) * 0.5j - angles[0]
        parts = torch.view_as_real(result)
        return parts.detach(), result.stride(), torch.autograd.grad(parts.sin().sum(), x)

    def run(device):
        function = rotated if device.type == "cpu" else wrap(rotated)
        return [function(torch.randn(2, 3, 4).to(device), torch.randn(3, 2).to(device)) for _ in range(2)]

    assert_same_on_both(run)


@pytest.mark.parametrize("size", [1, 5, 64, 100])
def test_triangular_systems(size):
    def run(device):
        matrix, right = (
            (torch.randn(2, size, size) / size + torch.eye(size)).to(device),
            torch.randn(size, 3).to(device),
        )
        return [torch.linalg.solve_triangular(matrix, right, upper=upper) for upper in (False, True)]

    assert_same_on_both(run)


def test_an_ill_conditioned_triangular_system(wgpu, device):
    times = torch.linspace(0, 1, 100, dtype=torch.float64)
    covariance = (-10 * (times[:, None] - times) ** 2).exp() + 1e-6 * torch.eye(100)
    factor = torch.linalg.cholesky(covariance).float()
    right = factor @ torch.randn(100, 3)
    exact = torch.linalg.solve_triangular(factor.double(), right.double(), upper=False)
    on_cpu, ours = (
        (torch.linalg.solve_triangular(factor.to(place), right.to(place), upper=False).cpu() - exact).abs().max()
        for place in ("cpu", wgpu)
    )
    assert ours < 5 * on_cpu
