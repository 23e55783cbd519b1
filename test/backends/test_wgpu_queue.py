"""How the wgpu backend submits, waits and stages, and its fallback on wgpu's public API."""

import sys
import types

import numpy as np
import pytest
import wgpu

import lazygrad as lg
from lazygrad.backends.wgpu import adapters, native, queue, rounding, subgroups
from lazygrad.backends.wgpu.calls import Calls
from lazygrad.backends.wgpu.device import WgpuBackend
from lazygrad.backends.wgpu.library import WGPU
from lazygrad.runtime.devices import adopt
from lazygrad.runtime.gpu.pool import OutOfMemoryError

pytestmark = pytest.mark.usefixtures("adapter")


def new_backend():
    lg.set_default_device(adopt("wgpu", lambda name: WgpuBackend(adapters.adapters(WGPU)[0], name)))
    return lg.get_default_device()._backend


@pytest.fixture
def backend():
    lg.set_default_device("wgpu")
    return lg.get_default_device()._backend


def exercise():
    """Uploads, parameters, replays far ahead of the device, copies, both kinds of read and a bad index."""
    data = np.arange(300_001, dtype=np.float32)
    x, total = lg.tensor(data), lg.zeros(4).realize()
    add = lg.jit(lambda: total.add_(1).sum())
    sums = [add() for _ in range(3 * queue.IN_FLIGHT)]
    lg.synchronize(x.device)
    assert [each.item() for each in sums] == [4 * (turn + 1) for turn in range(3 * queue.IN_FLIGHT)]
    np.testing.assert_array_equal((x * 2).numpy(), data * 2)
    with pytest.raises(IndexError, match="index 7"):
        total[lg.tensor([6]) + 1].item()
    assert total.tolist() == [3 * queue.IN_FLIGHT] * 4


def test_the_installed_wgpu_has_the_native_calls(backend):
    assert native.mismatch(backend._device) is None and isinstance(backend._queue.calls, native.NativeCalls)


def test_short_plans_that_wait_for_a_later_submit_keep_their_order(backend, monkeypatch):
    monkeypatch.setattr(backend._queue, "_gathers", True)
    exercise()


@pytest.mark.parametrize(
    "packed",
    [
        "bitcast<f32>(bitcast<u32>(x) & 0xffffe000u)",
        "select(x, clamp(x, -65504.0, 65504.0), abs(x) == 65520.0)",
        "select(x, 0.0, abs(x) < 6e-5)",
    ],
    ids=["toward zero", "saturating", "flushing"],
)
def test_a_driver_that_rounds_to_float16_otherwise_is_not_asked_to(monkeypatch, packed):
    monkeypatch.setattr(rounding, "SOURCE", rounding.SOURCE.replace("vec2(x,", f"vec2({packed},"))
    assert not new_backend().limits.packs_float16
    halves = lg.tensor(rounding.NUMBERS).half()
    assert " pack2x16float(" not in lg.explain(halves).kernels[0].source
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves.numpy(), rounding.NUMBERS.astype(np.float16))


@pytest.mark.parametrize("layout", ["as it is", "strided", "reversed", "too narrow", "refused"])
def test_shuffles_are_used_only_where_neighbours_share_a_subgroup(backend, monkeypatch, layout):
    adapter = adapters.adapters(WGPU)[0]
    if "subgroup" not in adapter.features:
        pytest.skip("the adapter has no subgroups")
    width = adapters._subgroup(adapter.info)
    # The check's kernel numbers its threads as another driver might.
    numbers = {"strided": "index % 8u * 32u + index / 8u", "reversed": "index ^ 3u", "refused": "nonsense"}
    source = subgroups.SOURCE.replace("thread: u32", "index: u32")
    source = source.replace("  let place", f"  let thread = {numbers.get(layout, 'index')};\n  let place")
    monkeypatch.setattr(subgroups, "SOURCE", source)
    if layout == "too narrow":
        monkeypatch.setattr(adapters, "_subgroup", lambda _: 256)
    assert backend.limits.subgroup == width
    assert new_backend().limits.subgroup == (width if layout == "as it is" else 1)
    rows = np.arange(300 * 64, dtype=np.float32).reshape(300, 64)
    sums = lg.tensor(rows).sum(1)
    assert ("subgroupShuffle" in lg.explain(sums).kernels[0].source) == (layout == "as it is")
    np.testing.assert_array_equal(sums.numpy(), rows.sum(1))


def changed(**replacements):
    """wgpu's library, with those names replaced or, by None, removed."""
    used = [*(f"wgpu{name}" for name in native._FUNCTIONS), *(f"WGPU{name}" for name in native._CONSTANTS)]
    names = {name: getattr(native.lib, name) for name in used} | replacements
    return types.SimpleNamespace(**{name: value for name, value in names.items() if value is not None})


@pytest.mark.parametrize(
    "change",
    [
        {"wgpuDevicePoll": None},
        {"wgpuQueueSubmit": native.lib.wgpuBufferUnmap},  # another signature
        {"WGPUMapAsyncStatus_Success": 0},
    ],
)
def test_a_change_in_the_library_is_noticed(backend, monkeypatch, change):
    monkeypatch.setattr(native, "lib", changed(**change))
    assert native.mismatch(backend._device) == f"{next(iter(change))} is missing or has changed"


def test_a_change_in_a_struct_is_noticed(backend, monkeypatch):
    monkeypatch.setitem(native._STRUCTS, "StringView", "size_t length; char* data")
    assert native.mismatch(backend._device) == "WGPUStringView is missing or has changed"


@pytest.mark.parametrize("missing", ["calls", "module"])
def test_without_the_native_calls_work_goes_through_the_public_api(monkeypatch, missing):
    monkeypatch.setattr(native, "lib", types.SimpleNamespace())
    monkeypatch.setattr(native, "libf", types.SimpleNamespace())
    if missing == "module":
        monkeypatch.delitem(sys.modules, native.__name__)
        monkeypatch.setitem(sys.modules, "wgpu.backends.wgpu_native._ffi", None)
    with pytest.warns(UserWarning, match="slower, public API"):
        assert type(new_backend()._queue.calls) is Calls
    exercise()
    with pytest.raises(RuntimeError, match="cannot be profiled"), lg.profile():
        lg.ones(3).realize()


def refuse_buffers(monkeypatch, backend, usage, times):
    """Makes wgpu find no memory for that many buffers with that usage."""
    create_buffer, refusals = backend._device.create_buffer, iter(range(times))

    def create(**descriptor):
        if descriptor["usage"] & usage and next(refusals, None) is not None:
            raise wgpu.GPUOutOfMemoryError("Out of Memory")
        return create_buffer(**descriptor)

    monkeypatch.setattr(backend._device, "create_buffer", create)


@pytest.mark.parametrize("usage", ["MAP_WRITE", "MAP_READ", "UNIFORM"])
def test_memory_outside_the_pool_is_tried_again_and_then_raises(monkeypatch, usage):
    backend, data = new_backend(), np.arange(1 << 19, dtype=np.float32)

    def work():
        np.testing.assert_array_equal((lg.tensor(data) * 2).numpy(), data * 2)

    lg.ones(1000).realize()  # this leaves an idle buffer
    refuse_buffers(monkeypatch, backend, getattr(wgpu.BufferUsage, usage), times=3)
    with pytest.raises(OutOfMemoryError, match=r"a buffer of [\d,]+ bytes, and tensors hold [\d,]+"):
        work()
    assert not any(backend.pool._idle.values())
    work()  # it is refused once, and succeeds at the second try


def test_a_plan_that_overwrites_runs_even_if_its_result_finds_no_staging_buffer(monkeypatch):
    backend = new_backend()
    x = lg.zeros(4).realize()
    refuse_buffers(monkeypatch, backend, wgpu.BufferUsage.MAP_READ, times=4)
    with pytest.raises(OutOfMemoryError):
        x.add_(1).tolist()
    assert x.tolist() == [1] * 4


def test_a_kernel_that_does_not_compile_is_named(backend, monkeypatch):
    x = lg.tensor([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="could not compile the kernel"):
        patch.setattr(backend, "source", lambda kernel: "nonsense")
        (x.flip(0) - x.square()).realize()
    assert (x.flip(0) - x.square())[:2].tolist() == [6, 2]


def test_a_negative_index_names_no_adapter():
    with pytest.raises(RuntimeError, match="cannot be negative"):
        lg.device("wgpu", -1)


def test_metal_gets_small_workgroups_and_fewer_bindings():
    real = adapters.adapters(WGPU)[0]
    info = {"backend_type": "Metal", "device": "Apple M2", "vendor_id": 0, "adapter_type": "IntegratedGPU"}
    limits = real.limits | {"max-storage-buffers-per-shader-stage": 31}
    found = adapters.compiler_limits(types.SimpleNamespace(info=info), limits, subgroups=True)
    assert (found.threads, found.bindings, found.subgroup) == (256, 28, 32)


@pytest.mark.parametrize(
    ("api", "driver", "listed"),
    [
        ("OpenGL", "3.3.0 NVIDIA 580.178.04", False),
        ("OpenGL", "OpenGL ES 3.0 Mesa", False),
        ("OpenGL", "OpenGL ES 3.2 Mesa", True),
        ("OpenGL", "4.5 (Core Profile) Mesa 22.3.6", True),
        ("Vulkan", "2.0.310", True),
    ],
)
def test_only_adapters_with_compute_shaders_are_listed(api, driver, listed):
    assert adapters._can_compute(types.SimpleNamespace(info={"backend_type": api, "description": driver})) == listed
