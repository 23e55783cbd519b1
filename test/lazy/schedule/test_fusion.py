"""What is fused, counted with no device."""

import pytest
from support.dry_run import dry_device, most_bindings

import lazygrad as lg
from lazygrad.codegen.target import Limits
from lazygrad.nn import functional as F

pytestmark = pytest.mark.usefixtures("dry")


def given(*shape, grad=False):
    return lg.ones(shape).realize().requires_grad_(grad)


def names(*tensors):
    return [kernel.name for kernel in lg.explain(*tensors).kernels]


ONE_KERNEL = {
    "chain": lambda: (given(64, 33) * 2 + given(33)).tanh().T.flip(0)[1:, ::2],
    "softmax": lambda: given(4, 12, 100).softmax(-1),
    "softmax over a middle axis": lambda: given(4, 12, 100).softmax(1),
    "softmax of a vocabulary": lambda: given(8, 50257).softmax(-1),
    "masked softmax": lambda: given(8, 8).masked_fill(lg.ones(8, 8).triu(1) > 0, -lg.inf).softmax(-1),
    "layer norm": lambda: F.layer_norm(given(4, 64, 768), (768,), given(768), given(768)),
    "layer norm of a sum": lambda: F.layer_norm(given(64, 96) + given(64, 96), (96,)),
    "linear, bias and GELU": lambda: F.gelu(F.linear(given(4, 1024, 768), given(3072, 768), given(3072))),
    "small linear, bias and GELU": lambda: F.gelu(F.linear(given(37, 50), given(70, 50), given(70))),
    "mid-sized linear and GELU": lambda: F.gelu(F.linear(given(64, 768), given(512, 768), given(512))),
    "linear and residual": lambda: given(512, 512) + F.linear(given(512, 128), given(512, 128)),
    "transposed product": lambda: given(128, 256).T @ given(512, 128).T,
    "norm and matrix-vector": lambda: F.linear(F.layer_norm(given(1, 768), (768,), given(768)), given(2304, 768)),
    "RMS norm and matrix-vector": lambda: F.linear(F.rms_norm(given(1, 512), (512,), given(512)), given(99, 512)),
    "attention": lambda: F.scaled_dot_product_attention(*[given(2, 4, 256, 64) for _ in "qkv"], dropout_p=0.1),
    "rotation of halves": lambda: lg.cat([-(x := given(8, 64))[:, 32:], x[:, :32]], 1) * given(64),
    "embedding": lambda: F.embedding(lg.tensor([[1, 2]]), given(10, 16)) + given(2, 16),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.parametrize("limits", [None, Limits()], ids=["large GPU", "browser"])
def test_one_kernel(name, limits):
    if limits:
        lg.set_default_device(dry_device(limits))
    assert len(names(ONE_KERNEL[name]())) == 1


def test_mean_and_variance_share_a_kernel():
    x = given(64, 100)
    assert len(names(x.mean(1), x.var(1), x.amax(1))) == 1


def test_sums_of_one_tensor_share_a_kernel_though_their_parts_overhang():
    gradient, x = given(16384, 768), given(16384, 768)
    sums = (gradient * x).sum(0), gradient.sum(0)
    assert len(names(*sums)) == 3  # and each adds up its own parts


def test_a_number_that_is_made_of_many_is_stored_for_its_readers():
    tensors = [given(512, 512) for _ in range(10)]
    total = sum(given() for _ in tensors)
    kernels = lg.explain(*[tensor * total for tensor in tensors]).kernels
    assert len(kernels) == 11 and most_bindings(kernels[1:]) == 3


def test_a_short_product_is_split_only_if_a_large_matrix_would_leave_the_device_idle():
    weight = given(768, 768)
    assert [len(names(given(rows, 768) @ weight)) for rows in (128, 4096)] == [2, 1]
    assert len(names(given(128, 256) @ given(256, 256))) == 1


def test_a_norm_has_its_own_kernel_where_very_many_workgroups_would_repeat_it():
    head = given(50257, 768)
    assert [len(names(F.linear(F.layer_norm(given(rows, 768), (768,)), head))) for rows in (1, 8)] == [1, 2]


def test_adamw_updates_a_parameter_in_one_kernel_and_in_place(dry):
    weight = lg.nn.Parameter(given(256, 256))
    optimizer = lg.optim.AdamW([weight])
    for _ in range(2):
        weight.grad = given(256, 256)
        dry.launched.clear()
        lg.reset_peak_memory_stats()
        before = lg.stats().bytes_live
        optimizer.step()
    assert len(dry.launched) == 1
    assert lg.stats().bytes_peak == before


def test_a_long_sum_and_a_thin_product_are_split():
    assert len(names(given(1 << 24).sum())) == 2
    assert len(names(given(16384, 256).T @ given(16384, 256))) == 2


def test_a_long_maximum_and_its_place_share_their_parts():
    assert names(*given(2, 50_000).max(1)) == ["argmax_max_50x2016", "argmax_max_2x25"]


def test_no_kernel_passes_the_binding_limit():
    lg.set_default_device(dry_device(Limits()))
    parts = [given(16) for _ in range(60)]
    for result in (sum(parts), lg.cat(parts), lg.stack(parts).sum(0)):
        assert most_bindings(lg.explain(result).kernels) <= 8


def test_reading_the_loss_before_backward_adds_no_product(dry):
    def products(read_first):
        model = lg.nn.Sequential(lg.nn.Linear(64, 128), lg.nn.GELU(), lg.nn.LayerNorm(128), lg.nn.Linear(128, 64))
        lg.realize(*model.parameters())
        dry.launched.clear()
        loss = F.cross_entropy(model(given(256, 64)), lg.zeros(256, dtype=lg.int64))
        if read_first:
            loss.item()
        loss.backward()
        lg.optim.AdamW(model.parameters()).step()
        loss.item()
        return sum(name.startswith("matmul") for name in dry.launched)

    assert products(read_first=True) == products(read_first=False) == 5


def test_an_embedding_gradient_is_no_product():
    table = given(50257, 64, grad=True)
    F.embedding(lg.tensor(list(range(512))), table).sum().backward()
    assert [name for name in names(table.grad) if name.startswith(("mat", "scatter"))] == ["scatter_50257x64"]


def test_each_kernel_says_why_it_ends():
    product = given(64, 64) @ given(64, 64)
    plan = lg.explain((product.exp() @ given(64, 64)).sum())
    assert "a matrix product reads each of its elements many times" in plan.kernels[0].reason
    assert plan.kernels[-1].reason == "it is a result"
    assert all(kernel.name in str(plan) and "fn main(" in kernel.source for kernel in plan.kernels)
    assert lg.stats().launches == 3  # those of `given`


def test_explain_works_on_numpy_and_for_computed_tensors():
    lg.set_default_device("numpy")
    x = given(8, 8)
    assert len(names(x.softmax(1))) == 1
    assert names(x) == []
    with pytest.raises(TypeError, match="one or more tensors"):
        lg.explain([x])
