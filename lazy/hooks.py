"""What `lazygrad.nn` needs beyond the public API. Private: it may change in any release."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from lazygrad.frontend.attention import scaled_dot_product_attention
from lazygrad.frontend.composites import class_indices, class_loss, dropout, gelu, normalize, pick_class, silu
from lazygrad.frontend.engine import realize_step, realize_with_step
from lazygrad.frontend.gathering import embedding, one_hot
from lazygrad.frontend.joining import pad
from lazygrad.frontend.products import contract, linear
from lazygrad.frontend.promotion import Fixed, wide
from lazygrad.frontend.shaping import sliced, windows
from lazygrad.frontend.tensor import Tensor
from lazygrad.frontend.views import Reshape
from lazygrad.ops.dtypes import float32
from lazygrad.runtime import cell
from lazygrad.runtime.cell import Cell, guard
from lazygrad.runtime.compute import no_collection
from lazygrad.runtime.devices import Device, resolve

__all__ = [
    "Fixed", "class_indices", "class_loss", "contract", "dropout", "embedding", "fresh_scalars", "gelu", "guard",
    "linear", "no_collection", "normalize", "note_rebind", "one_hot", "pad", "pick_class", "realize_step",
    "realize_with_step", "scaled_dot_product_attention", "silu", "sliced", "storage_key", "wide", "windows",
]  # fmt: skip


def fresh_scalars(source: Callable[[], Sequence[float]], device: str | Device) -> list[Tensor]:
    """The numbers that `source` gives, as 0-d float32 tensors. `jit` calls it again at each replay."""
    return [Tensor._wrap(node, resolve(device)) for node in cell.fresh_scalars(source, float32)]


def note_rebind() -> None:
    """Say that a module or an optimizer now holds other tensors, which makes what `jit` has recorded stale."""
    Cell.rebinds += 1


def storage_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that show the same elements in the same places, as tied weights do."""
    views = tensor._views
    while views and type(views[-1]) is Reshape:
        views = views[:-1]
    return tensor._cell, views, tensor._shape
