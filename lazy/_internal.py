"""What `lazygrad.nn` needs beyond the public API. Private: it may change in any release."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from lazygrad._absent import advice, lookup, missing
from lazygrad.functions.attention import scaled_dot_product_attention
from lazygrad.functions.composites import (
    class_indices,
    class_loss,
    dropout,
    gelu,
    normalize,
    normalize_gradients,
    pick_class,
    silu,
)
from lazygrad.functions.gathering import embedding, gathered, one_hot
from lazygrad.functions.generator import default_generator, draw_key
from lazygrad.functions.padding import enlarged, pad, pad_fixed, trimmed
from lazygrad.functions.products import contract, linear
from lazygrad.functions.random import dropped
from lazygrad.functions.shaping import overlap_added, permuted, sliced, windows
from lazygrad.gradients.backward import after_backward_through
from lazygrad.graph.lock import lock, locked
from lazygrad.ops.dtypes import DType, float32
from lazygrad.runtime import cell
from lazygrad.runtime.backend import DeviceInfo
from lazygrad.runtime.cell import guard, note_call, note_scheduled, note_settings
from lazygrad.runtime.changes import ReportingDict, note_change
from lazygrad.runtime.compute import collect_rarely, no_collection
from lazygrad.runtime.devices import Device, resolve
from lazygrad.runtime.transaction import Transaction
from lazygrad.tensor import frontend
from lazygrad.tensor.arguments import need_float, need_tensors
from lazygrad.tensor.core import Tensor, wrap, writable
from lazygrad.tensor.evaluation import (
    foreign_backward,
    note_gradients,
    realize_step,
    realize_unread,
    realize_with_step,
    start_early,
)
from lazygrad.tensor.hints import hinted, hinting, kind_of
from lazygrad.tensor.nested import leaves, map_leaves
from lazygrad.tensor.promotion import Fixed, autocasted, precise, wide
from lazygrad.tensor.ranges import need_countable, need_possible
from lazygrad.tensor.recipes import update_by_recipe
from lazygrad.tensor.views import Reshape

if TYPE_CHECKING:
    from lazygrad.capture.bundle import Bundle

__all__ = [
    "Fixed", "ReportingDict", "advice", "after_backward_through", "all_or_nothing", "autocasted", "class_indices",
    "class_loss", "collect_rarely", "contract", "device_info", "dropout", "embedding", "enlarged", "foreign_backward",
    "fresh_scalars", "frontend", "gathered", "gelu", "guard", "hinted", "hinting", "is_recording", "kind_of", "leaves",
    "linear", "lock", "locked", "lookup", "map_leaves", "missing", "need_countable", "need_float", "need_possible",
    "need_tensors", "no_collection", "normalize", "normalize_gradients", "note_call", "note_change", "note_gradients",
    "note_scheduled", "note_settings", "one_hot", "overlap_added", "overwrite", "pad", "pad_fixed", "permuted",
    "pick_class", "precise", "random_bookmark", "read_only", "realize_step", "realize_unread", "realize_with_step",
    "release_memory", "reshaped", "resolve", "scaled_dot_product_attention", "silu", "sliced", "start_early",
    "storage_key", "trimmed", "update_by_recipe", "watch", "web_bundle", "wide", "windows", "writable",
]  # fmt: skip


def fresh_scalars(source: Callable[[], Sequence[float]], device: str | Device, dtype: DType = float32) -> list[Tensor]:
    """The numbers that `source` gives, as 0-d floating point tensors. `jit` calls it again at each replay."""
    return [wrap(node, resolve(device)) for node in cell.fresh_scalars(source, dtype)]


def random_bookmark() -> Callable[[], object]:
    """A function that takes the default generator back to where it is now. Under `jit`, each replay does the same."""
    place: list[int] = []

    def note() -> list[int]:
        place[:] = default_generator._seed, default_generator._draws
        return []

    def rewind() -> list[int]:
        default_generator._seed, default_generator._draws = place
        return []

    cell.fresh_scalars(note, float32)
    return partial(cell.fresh_scalars, rewind, float32)


def drawn_dropout(p: float, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """A dropout that zeroes the same elements at each call."""
    return partial(dropped, p=p, shape=shape, key=draw_key())


def is_recording() -> bool:
    """Whether `jit` is recording, so that no value can be read."""
    return cell.watching.watcher is not None


@locked
def overwrite(input: Tensor, function: Callable[..., Tensor], *args: object) -> Tensor:
    """Write `function(input, *args)` to `input`."""
    return input.copy_(function(input, *args))


def read_only(tensor: Tensor, reason: str) -> Tensor:
    """A clone. A write to it, or to a view of it, raises RuntimeError with `reason`."""
    result = tensor.clone()
    result._cell = cell.ReadOnlyCell(result._node(), result._cell.device, reason)
    return result


def all_or_nothing(tensors: Iterable[Tensor], undo: Callable[[], None]) -> Transaction:
    """For a block that writes `tensors` and computes them. If that fails they go back, and `undo` is called."""
    transaction = Transaction([undo])
    for tensor in tensors:
        transaction.save(tensor._cell)
    return transaction


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`view` without its checks."""
    return tensor._viewed(Reshape(shape))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor._root()


def storage_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that show the same elements in the same places, as tied weights do."""
    views = tensor._views
    while views and type(views[-1]) is Reshape:
        views = views[:-1]
    return tensor._cell, views, tensor._shape


def watch(module: object) -> Callable[[], bool]:
    """A function that says whether all that `module` can reach is still as it is now."""
    from lazygrad.capture.snapshot import Snapshot

    return Snapshot(module).holds


def array_state(array: object) -> Hashable:
    """What `jit` compares to tell whether a numpy array has changed."""
    from lazygrad.capture.readers import array_state

    return array_state(array)


def web_bundle(names: Mapping[str, Tensor]) -> Bundle:
    """Where to add functions that are to run in a browser. Only this loads the compiler."""
    from lazygrad.capture.bundle import Bundle

    return Bundle(names)


def device_info(device: Device) -> DeviceInfo:
    return device._backend.info


def release_memory(device: Device) -> None:
    """Give the memory that no tensor holds back to the device."""
    with lock:
        device._backend.release_memory()
