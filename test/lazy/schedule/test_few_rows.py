"""The kernels of a decoding step, counted with no device."""

import re

import pytest
from support import few_rows
from support.dry_run import dry_device, most_bindings
from support.few_rows import BLOCK

import lazygrad as lg
from lazygrad.codegen.target import Limits
from lazygrad.nn import functional as F
from lazygrad.nn.models import GPT2, GPT2Config
from lazygrad.schedule import prologues

pytestmark = pytest.mark.usefixtures("dry")


def given(*shape, dtype=lg.float32):
    return lg.ones(shape, dtype=dtype).realize()


def names(*tensors):
    return [kernel.name for kernel in lg.explain(*tensors).kernels]


def kinds(*tensors):
    return [name.split("_")[0] for name in names(*tensors)]


@pytest.mark.parametrize("batch", range(1, 9))
def test_a_gpt2_layer_is_five_kernels(dry, batch):
    dtype = (lg.float32, lg.float16)[batch % 2]
    model = GPT2(GPT2Config(vocab_size=1000, n_layer=2)).to(dtype)
    lg.realize(*model.parameters())
    prompts = [[1] * (4 if batch > 4 and row else 2) for row in range(batch)]
    model.generate(prompts, 2, temperature=0)
    layer = [f"{batch}x2304x768", "attention", f"{batch}x768x768", f"{batch}x3072x768", f"{batch}x768x3072"]
    launched = [re.sub("matvec_|_out.*", "", name) for name in dry.launched]
    assert launched[-13:-1] == [*layer, *layer, f"{batch}x1000x768", f"argmax_max_{batch}x1000"]


def llama_step(batch, dtype, fused=False, rotate=few_rows.rotate_halves, ragged=False):
    def make(*shape):
        return given(*shape, dtype=dtype)

    position, x = given(dtype=lg.int32), make(batch, 1, 2048)
    places, cos, sin = given(batch, 1, 1, dtype=lg.int64) if ragged else position, make(1024, 64), make(1024, 64)
    weights = [few_rows.llama_weights(make, 2048, 256, 5632, fused) for _ in range(2)]
    caches = [[make(batch, 4, 256, 64) for _ in "kv"] for _ in range(2)]
    angles = cos[places], sin[places]
    for layer in range(2):
        x = few_rows.llama_layer(x, weights[layer], angles, caches[layer], position, rotate)
    return x, *caches[0], *caches[1]


LAYER = ["matvec", "attention", "matvec", "matvec", "matvec"]


@pytest.mark.parametrize("batch", range(1, 9))
def test_a_llama_layer_is_five_kernels(batch):
    assert kinds(*llama_step(batch, (lg.float16, lg.float32, lg.bfloat16)[batch % 3])) == 2 * LAYER


@pytest.mark.parametrize("options", [{"fused": True}, {"rotate": few_rows.rotate_neighbours}], ids=["fused", "pairs"])
def test_other_ways_to_write_a_llama_layer_fuse_as_well(options):
    assert kinds(*llama_step(8, lg.float16, **options)) == 2 * LAYER


def test_a_position_for_each_row_is_checked_once():
    found = names(*llama_step(4, lg.float16, ragged=True))
    assert [name.split("_")[0] for name in found[-10:]] == 2 * LAYER
    assert len(found) <= 12


def test_sixteen_rows_give_each_norm_a_kernel():
    assert kinds(*llama_step(16, lg.float16)) == 2 * ["sum", "matvec", "attention", "matvec", "sum", "matvec", "matvec"]


UNPACKINGS = {
    "8 bits": (few_rows.from_8_bits, lg.int8, BLOCK),
    "4 bits": (few_rows.from_4_bits, lg.uint8, BLOCK // 2),
    "4 bits by shifts": (few_rows.from_4_bits_by_shifts, lg.uint8, BLOCK // 2),
}


def quantized(name, dtype):
    unpack, stored, length = UNPACKINGS[name]
    return unpack(given(4096, 64, length, dtype=stored), given(4096, 64, dtype=dtype))


@pytest.mark.parametrize("name", UNPACKINGS)
@pytest.mark.parametrize("rows", [1, 2, 7, 8, 16, 17, 64])
def test_a_quantized_weight_is_never_stored_as_floats(name, rows):
    dtype = (lg.float32, lg.float16)[rows % 2]
    weight = quantized(name, dtype)  # even though this holds it
    x = F.rms_norm(given(rows, 2048, dtype=dtype), (2048,), given(2048, dtype=dtype))
    y = F.linear(x, weight)
    del x
    assert len(names(y)) == 1 if rows <= 8 else 1 < len(names(y)) <= 3
    before = lg.stats().bytes_live
    lg.reset_peak_memory_stats()
    y.realize()
    assert lg.stats().bytes_peak - before < weight.nbytes / 2


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", *UNPACKINGS])
@pytest.mark.parametrize("rows", [1, 5, 16])
def test_the_matrix_is_read_in_words_of_16_bytes(name, rows):
    weight = quantized(name, lg.float32) if name in UNPACKINGS else given(4096, 2048, dtype=getattr(lg, name))
    (kernel,) = lg.explain(F.linear(given(rows, 2048, dtype=weight.dtype), weight)).kernels
    assert re.search(r"in1: array<vec4<[fu]32>>", kernel.source)
    assert not re.search(r"load\d_in1\(|in1\[\w+ >> 2u\]", kernel.source)


@pytest.mark.parametrize(("columns", "terms"), [(3072, 768), (768, 3072), (12_288, 32)])
def test_one_wave_of_workgroups_is_spread_over_every_unit(dry, monkeypatch, columns, terms):
    y = F.linear(given(8, terms), given(columns, terms))
    monkeypatch.setattr(dry, "bind", lambda compiled, *_: compiled.kernel.groups)
    y.realize()
    assert dry.launched[-1] == dry.limits.units


def test_a_matrix_that_lies_the_other_way_is_one_kernel_too():
    y = F.layer_norm(given(3, 768), (768,)) @ given(768, 2304)
    assert names(y) == ["matvec_3x2304x768"]
    assert names(given(2304, 768) @ given(768, 3)) == ["matvec_3x2304x768"]


def test_a_norm_that_something_else_needs_keeps_its_kernel():
    h = F.layer_norm(given(2, 768), (768,))
    assert kinds(F.linear(h, given(768, 768)), h) == ["sum", "matvec"]


def test_a_norm_over_other_rows_keeps_its_kernel():
    y = F.linear(given(8, 2, 16).softmax(-1).transpose(0, 1).reshape(16, 16)[:8], given(768, 16))
    z = given(4, 16).softmax(-1).flip(0) @ given(16, 768)
    assert kinds(y) == kinds(z) == ["max", "matvec"]


def test_the_search_for_a_prologue_does_not_follow_every_path(monkeypatch):
    visits = []
    monkeypatch.setattr(prologues, "_is_statistic", lambda node, _product: visits.append(node))
    state = [given(1, 64) for _ in range(6)]
    for _ in range(7):
        state = [sum(state[:i] + state[i + 1 :]).tanh() for i in range(6)]
    y = F.linear(sum(state), given(64, 64))
    del state
    assert kinds(y)[-1] == "matvec"
    assert 0 < len(visits) <= prologues.MOST_STORED * len(set(visits))


def test_a_long_sum_with_few_results_is_split():
    assert len(names(given(60000, 10).T @ given(60000, 16))) == 2


def test_a_decoding_step_keeps_within_a_browsers_limits():
    lg.set_default_device(dry_device(Limits()))
    kernels = lg.explain(*llama_step(8, lg.float16)).kernels
    assert most_bindings(kernels) <= 8
    assert max(map(shared_bytes, kernels)) <= Limits().shared_bytes


def test_paired_products_keep_within_a_browsers_buffers():
    """Their reader could also join the later sum, which would leave them four results to store."""
    lg.set_default_device(dry_device(Limits()))

    def result(x):
        a, b = (F.linear(x, given(32, 64)) for _ in "ab")
        c, d = (a + given(32)).tanh(), (b + given(32)).tanh()
        later = given(2, 32, 8).sum(-1)
        return a * b + c * c.roll(16, 1) + d * d.roll(16, 1) + later

    kernels = lg.explain(result(given(2, 64))).kernels
    assert most_bindings(kernels) <= 8


@pytest.mark.parametrize("rows", [2, 4, 8])
def test_a_norm_does_not_make_a_quantized_product_several_times_as_long(dry, rows):
    packed, scales = given(4096, 128, 16, dtype=lg.uint8), given(4096, 128, dtype=lg.float16)

    def lines(norm):
        result = F.linear(norm(given(rows, 4096, dtype=lg.float16)), few_rows.from_4_bits(packed, scales))
        (kernel,) = lg.explain(result).kernels
        return kernel.source.count("\n")

    assert lines(lambda x: F.rms_norm(x, (4096,))) < 2.5 * lines(lambda x: x)


def shared_bytes(kernel):
    arrays = re.findall(r"var<workgroup> \w+: array<(vec4)?<?\w+>?, (\d+)>", kernel.source)
    return sum(int(size) * (16 if vector else 4) for vector, size in arrays)


@pytest.mark.parametrize("rows", [1, 8])
def test_the_longest_sums_keep_within_a_software_drivers_loops(rows):
    lg.set_default_device(dry_device(Limits(unroll=False, units=4, subgroup=4, loop_steps=65_535)))
    x, matrices = given(rows, 131_071), [given(131_071, 128) for _ in range(3)]
    assert kinds(*[x @ matrix for matrix in matrices]) == ["matvec"]
