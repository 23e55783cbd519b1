"""Random programs of views, strides and in-place writes give what the CPU gives, or raise where it does."""

import random

import pytest
import torch

import lazygrad as lg


def some_dim(rng, x):
    return rng.randrange(max(x.ndim, 1))


def some_shape(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def some_slices(rng, x):
    starts = [rng.randrange(size // 2 + 1) for size in x.shape]
    return tuple(
        slice(a, rng.randint(a, size + 2), rng.choice([1, 1, 2, 3])) for a, size in zip(starts, x.shape, strict=True)
    )


def some_strides(rng, x):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
    return x.as_strided(shape, [rng.randint(0, 7) for _ in shape], rng.randint(0, 5))


def some_index(rng, x, dim):
    return torch.tensor(rng.sample(range(x.size(dim)), rng.randint(0, x.size(dim))), dtype=torch.long, device=x.device)


def ramp(x, shape=None):
    shape = x.shape if shape is None else torch.Size(shape)
    return (torch.arange(shape.numel()) % 7).view(shape).to(x.device, x.dtype)


def overlaps(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )
    return places.unique().numel() < x.numel()


def set_data(rng, x, y):
    x.data = y


def assign_rows(rng, x, y):
    x[some_index(rng, x, 0)] = 3


def assign_masked(rng, x, y):
    x[x > 2] = -1


def copy_from_cpu(rng, x, y):
    x.copy_(ramp(x).cpu())


def add_rows(rng, x, y):
    index = some_index(rng, x, 0)
    x.index_add_(0, index, ramp(x, (len(index), *x.shape[1:])))


# Each takes a generator of its choices and two tensors.
RESULTS = [
    lambda rng, x, y: x[some_slices(rng, x)],
    lambda rng, x, y: x[some_slices(rng, x)],
    lambda rng, x, y: x.permute(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, y: x.transpose(some_dim(rng, x), some_dim(rng, x)),
    lambda rng, x, y: x.view(some_shape(rng, x.numel())),
    lambda rng, x, y: x.reshape(some_shape(rng, x.numel())),
    lambda rng, x, y: x.select(some_dim(rng, x), rng.choice([0, 1, -1])),
    lambda rng, x, y: x.unsqueeze(some_dim(rng, x)),
    lambda rng, x, y: x.squeeze(),
    lambda rng, x, y: x.expand([2, *[3 if size == 1 else size for size in x.shape]][rng.randrange(2) :]),
    lambda rng, x, y: x.diagonal(rng.randint(-1, 1), 0, -1),
    lambda rng, x, y: x.unfold(some_dim(rng, x), 2, rng.randint(1, 3)),
    lambda rng, x, y: rng.choice(x.chunk(2, some_dim(rng, x))),
    lambda rng, x, y: some_strides(rng, x),
    lambda rng, x, y: x.contiguous(),
    lambda rng, x, y: x.detach(),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.to(rng.choice([torch.float32, torch.int32, torch.int64, torch.int16])),
    lambda rng, x, y: x.cpu().to(x.device, copy=True),
    lambda rng, x, y: x + y.to(x.dtype),
    lambda rng, x, y: ramp(x, x.shape[-1:]) - x,
    lambda rng, x, y: torch.where(x > 1, x, ramp(x)),
    lambda rng, x, y: torch.zeros_like(x),
    lambda rng, x, y: torch.add(x, 1, out=x.new_empty(0)),
]
CHANGES_OF_SHAPE = [
    set_data,
    lambda rng, x, y: x.transpose_(some_dim(rng, x), some_dim(rng, x)),
    lambda rng, x, y: x.unsqueeze_(0),
    lambda rng, x, y: x.set_(y) if x.dtype is y.dtype else None,
    lambda rng, x, y: x.resize_(some_shape(rng, rng.randint(1, 30))).copy_(ramp(x)),
]
WRITES = [
    assign_rows,
    assign_masked,
    copy_from_cpu,
    add_rows,
    lambda rng, x, y: x.add_(1),
    lambda rng, x, y: x.neg_(),
    lambda rng, x, y: x.copy_(y.clone()),
    lambda rng, x, y: x.sub_(ramp(x)),
    lambda rng, x, y: x.masked_fill_(x < 0, 5),
    lambda rng, x, y: torch.clamp(ramp(x), max=4, out=x),
    lambda rng, x, y: torch._foreach_add_([x], 2),
]
FILLS = [lambda rng, x, y: x.fill_(rng.randint(1, 9)), lambda rng, x, y: x.zero_()]  # their elements may overlap


def facts(x):
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]
    return x.dtype, tuple(x.shape), strides


def run_program(seed, device, steps=30):
    rng = random.Random(seed)
    first = [torch.arange(24.0).view(2, 3, 4), torch.arange(20.0).view(4, 5), torch.arange(12)]
    pairs = [(x, x.to(device)) for x in first]
    for step in range(steps):
        kind = rng.choices([RESULTS, WRITES, FILLS, CHANGES_OF_SHAPE], [12, 5, 1, 1])[0]
        statement, choices = rng.choice(kind), rng.random()
        (x, our_x), (y, our_y) = rng.choice(pairs[-6:] + pairs), rng.choice(pairs)
        if (kind is WRITES and overlaps(x)) or (kind is CHANGES_OF_SHAPE and x.storage_offset() > 0):
            continue  # the result is unspecified, or so are the elements that `resize_` would pass over
        try:
            expected = statement(random.Random(choices), x, y)
        except (RuntimeError, IndexError, ValueError):
            if kind is RESULTS:
                with pytest.raises((RuntimeError, IndexError, ValueError)):
                    statement(random.Random(choices), our_x, our_y)
            continue
        try:
            actual = statement(random.Random(choices), our_x, our_y)
        except RuntimeError:
            # A storage that `resize_` has grown keeps its old size for the tensors that were on it before.
            assert our_x.untyped_storage().nbytes() < x.untyped_storage().nbytes() and kind is RESULTS
            continue
        if kind is RESULTS and expected.numel() < 200:
            pairs.append((expected, actual))
        for theirs, ours in pairs:
            if facts(ours) == facts(theirs):  # the strides of axes of size 1 are free, but later results follow them
                ours.as_strided_(ours.shape, theirs.stride())
        where = f"seed {seed}, step {step}, line {statement.__code__.co_firstlineno}"
        for theirs, ours in pairs:
            assert facts(ours) == facts(theirs), where
        if rng.random() < 0.2:  # a read computes, so most steps stay pending
            theirs, ours = rng.choice(pairs)
            assert ours.tolist() == theirs.tolist(), where
    for theirs, ours in pairs:
        assert ours.tolist() == theirs.tolist(), f"seed {seed}"


@pytest.mark.filterwarnings("ignore:.*so it runs on the CPU")  # int16 does
@pytest.mark.parametrize("backend", ["numpy", "wgpu"])
def test_random_programs(backend, wgpu, request):
    if backend == "wgpu":
        request.getfixturevalue("adapter")
    lg.set_default_device(backend)
    seeds = request.config.getoption("--seeds") or ("0:500" if backend == "numpy" else "500:512")
    for seed in range(*map(int, seeds.split(":"))):
        run_program(seed, wgpu)


def test_a_write_to_elements_that_overlap_raises(wgpu):
    for view in (
        torch.zeros(3, device=wgpu).expand(2, 3),
        torch.zeros(9, device=wgpu).as_strided((2, 2, 2), (0, 3, 2)),
    ):
        with pytest.raises(RuntimeError, match="overlap"):
            view.add_(torch.ones(view.shape, device=wgpu))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float16, torch.float64, torch.complex64])
@pytest.mark.filterwarnings("ignore:.*so it runs on the CPU")
def test_a_view_as_another_dtype_shares_the_bits(dtype, wgpu):
    results = []
    for device in ("cpu", wgpu):
        x = torch.arange(8.0, device=device)
        view = x.view(dtype)
        view[1] = 7
        view.add_(1)
        x[4:] *= 2
        results.append((x.view(torch.int32).tolist(), view.tolist()))
    assert results[0] == results[1]


def test_channels_stay_last(wgpu):
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    )
    x = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    expected = layers(x)
    actual = layers.to(wgpu, memory_format=torch.channels_last)(x.to(wgpu))
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual.cpu(), expected)


def test_tensors_cross_with_no_copy(wgpu, device):
    theirs = torch.arange(6.0, device=wgpu).view(2, 3)
    lg.realize(theirs)
    before = lg.stats().bytes_live
    ours = lg.from_torch(theirs.t())
    back = lg.to_torch(ours[1])
    lg.realize(ours, back)
    assert lg.stats().bytes_live == before
    ours[0] += 10
    back.mul_(-1)
    theirs[0, 2] = 7
    assert theirs.tolist() == ours.T.tolist() == [[10, -1, 7], [13, -4, 5]]
    assert back.tolist() == [-1, -4]


def test_what_cannot_cross_says_why(wgpu):
    with pytest.raises(RuntimeError, match=r"on cpu: move it with \.to"):
        lg.from_torch(torch.ones(2))
    with pytest.raises(RuntimeError, match="cannot share"):
        lg.from_torch(torch.ones(5, device=wgpu).unfold(0, 3, 1))
    with pytest.raises(TypeError, match="expected a PyTorch tensor"):
        lg.from_torch(lg.ones(2))
