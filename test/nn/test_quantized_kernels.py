"""The kernels of quantized layers at the sizes of a Llama of 1.1 billion weights, counted with no device."""

import re

import pytest
from support.dry_run import dry_device
from support.few_rows import rotate_halves
from support.quantized import random_layer

import lazygrad as lg
from lazygrad import nn
from lazygrad.nn import functional as F
from lazygrad.nn.layers.packing import FORMATS

WIDTH, KEY_WIDTH, HIDDEN, VOCABULARY = 2048, 256, 5632, 32000


@pytest.fixture(autouse=True)
def _dry(_default_device):
    lg.set_default_device(dry_device())


def given(*shape, dtype):
    return lg.ones(shape, dtype=dtype).realize()


def layer_step(kind, rows, dtype):
    """One token for each row. It gives what the step changes."""
    shapes = [(WIDTH, WIDTH), *2 * [(KEY_WIDTH, WIDTH)], (WIDTH, WIDTH), *2 * [(HIDDEN, WIDTH)], (WIDTH, HIDDEN)]
    *projections, out, gate, up, down = (random_layer(nn.Linear, kind, *shape, dtype, fill=False) for shape in shapes)
    x, gain, position = given(rows, 1, WIDTH, dtype=dtype), given(WIDTH, dtype=dtype), given(dtype=lg.int32)
    keys, values = (given(rows, 4, 256, 64, dtype=dtype) for _ in "kv")
    angles = given(64, dtype=dtype), given(64, dtype=dtype)
    h = F.rms_norm(x, (WIDTH,), gain, 1e-5)
    q, k, v = (each(h).view(rows, 1, -1, 64).transpose(1, 2) for each in projections)
    keys.narrow(2, position, 1).copy_(rotate_halves(k, *angles))
    values.narrow(2, position, 1).copy_(v)
    mixed = F.scaled_dot_product_attention(
        rotate_halves(q, *angles), keys, values, key_length=position + 1, enable_gqa=True
    )
    x = x + out(mixed.transpose(1, 2).flatten(2))
    h = F.rms_norm(x, (WIDTH,), gain, 1e-5)
    return x + down(F.silu(gate(h)) * up(h)), keys, values


def allocated(plan):
    return int(re.search(r"allocating ([\d,]+)", str(plan))[1].replace(",", ""))


@pytest.mark.parametrize(
    ("kind", "rows"), [("q8_0", 8), ("q4_0", 4), ("q5_0", 2), ("q4_k", 1), ("q5_k", 1), ("q6_k", 1)]
)
def test_a_layer_is_five_kernels(kind, rows):
    plan = lg.explain(*layer_step(kind, rows, lg.float16))
    assert [kernel.name.split("_")[0] for kernel in plan.kernels] == ["matvec", "attention", *3 * ["matvec"]]
    assert allocated(plan) < KEY_WIDTH * WIDTH


@pytest.mark.parametrize("kind", FORMATS)
def test_no_weight_is_hidden_on_its_way_into_a_product(kind):
    """That would double the work of unpacking it."""
    layer = random_layer(nn.Linear, kind, HIDDEN, WIDTH, lg.float32, fill=False)
    [kernel] = lg.explain(layer(given(1, WIDTH, dtype=lg.float32))).kernels
    weights = re.findall(r"fma\(\S+, (\w+), ", kernel.source.partition("fn main")[2])
    assert len(weights) >= 32 and not any(f"let {weight} = hidden(" in kernel.source for weight in weights)


@pytest.mark.parametrize("kind", FORMATS)
def test_sixteen_rows_unpack_inside_the_product_from_wide_words(kind):
    layer = random_layer(nn.Linear, kind, HIDDEN, WIDTH, lg.bfloat16, fill=False)
    [kernel] = lg.explain(layer(given(16, WIDTH, dtype=lg.bfloat16))).kernels
    assert kernel.name.startswith("matvec") and "array<vec4<u32>>" in kernel.source
    assert kernel.source.count("bfloat16_bits(") <= 3  # the result is rounded, and no weight


@pytest.mark.parametrize("kind", FORMATS)
def test_a_lookup_unpacks_only_its_rows(kind):
    table = random_layer(nn.Embedding, kind, VOCABULARY, WIDTH, fill=False)
    assert allocated(lg.explain(table(given(3, 1, dtype=lg.int64)))) < 2 * 3 * WIDTH * 4


@pytest.mark.parametrize("kind", FORMATS)
def test_a_head_that_reads_the_tables_weight_stores_nothing(kind):
    table = random_layer(nn.Embedding, kind, VOCABULARY, WIDTH, lg.float16, fill=False)
    assert len(lg.explain(given(1, WIDTH, dtype=lg.float16) @ table.weight.T).kernels) == 1


def test_nothing_is_unpacked_while_the_loads_are_in_flight():
    layer = random_layer(nn.Linear, "q6_k", KEY_WIDTH, WIDTH, fill=False)
    [kernel] = lg.explain(layer(given(1, WIDTH, dtype=lg.float32))).kernels
    early, late = kernel.source.partition("fn main")[2].split("workgroupBarrier()", 1)
    assert "load_words" in early and "f32(" not in early and "f32(" in late


def test_training_unpacks_one_weight_at_a_time():
    model = nn.Sequential(*[random_layer(nn.Linear, "q4_0", WIDTH, WIDTH, fill=False) for _ in range(8)])
    x = given(256, WIDTH, dtype=lg.float32).requires_grad_()
    model(x).square().sum().backward()
    assert allocated(lg.explain(x.grad)) < 3 * WIDTH * WIDTH * 4  # with the activations and the parts of their sums
