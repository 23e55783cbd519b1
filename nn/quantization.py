"""`quantize`: rounding a model's matrices to 8 or 4 bits. It gives the codes and scales that llama.cpp would."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.layers.computed_weight import need_replaceable, set_weight, stored_weight
from lazygrad.nn.layers.linear import Embedding, Linear
from lazygrad.nn.layers.low_rank_weight import without_adapter
from lazygrad.nn.layers.packed_weight import PackedWeight
from lazygrad.nn.layers.packing import BLOCK, Parts, pack_in_bands
from lazygrad.nn.module import Module

Model = TypeVar("Model", bound=Module)

_FARTHEST_CODE = {"q8_0": 127, "q4_0": 8}  # from zero
_LEAST_SCALE = 2.0**-20  # below this, rounding a scale to float16 can change it by more than 3%


def quantize(model: Model, type: str) -> Model:
    """Replace the weights of the Linear and Embedding layers by "q8_0" or "q4_0" ones, in place, and return `model`.

    They stay packed on the device and in the state dict, and tied ones stay tied. They are not trained, but gradients
    pass through them. `layer.weight` still reads as a tensor. If it raises, no layer has changed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"quantize: expected a module, not {model.__class__.__name__}")
    if type not in ("q8_0", "q4_0"):
        raise ValueError(f'quantize: the type must be "q8_0" or "q4_0", not {type!r}')
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear | Embedding)}
    if not layers:
        raise ValueError(f"quantize: {model.__class__.__name__} has no Linear or Embedding layer")
    need_replaceable("quantize", model, layers)
    holders = {f"{name}.weight".lstrip("."): without_adapter(layer) for name, layer in layers.items()}
    shared = _other_tensors(model, holders)
    packed: dict[Hashable, PackedWeight] = {}
    changes = []
    for name, holder in holders.items():
        weight = stored_weight(holder)
        key = _internal.storage_key(weight) if isinstance(weight, Tensor) else id(weight)
        if key in shared:
            warnings.warn(f"quantize: {name} is left as it is, since it is tied to {shared[key]}", stacklevel=2)
        elif not holder.weight.is_floating_point():
            warnings.warn(f"quantize: {name} is left as it is, since it holds {holder.weight.dtype}", stacklevel=2)
        elif holder.weight.numel() and not (isinstance(weight, PackedWeight) and weight.kind == type):
            if key not in packed:
                packed[key] = _quantized(name, holder.weight, type)
            changes.append((holder, packed[key]))
    for holder, new in changes:
        set_weight(holder, new)
    return model


def _other_tensors(model: Module, holders: dict[str, Module]) -> dict[Hashable, str]:
    """The names of the tensors that are no such layer's weight, by their storage."""
    known, found = {id(holder) for holder in holders.values()}, {}
    for path, module in model.named_modules():
        for name, tensor in (*module.named_parameters(path, False), *module.named_buffers(path, False)):
            if not (id(module) in known and name.rpartition(".")[2] == "weight"):
                found[_internal.storage_key(tensor)] = name
    return found


def _quantized(name: str, weight: Tensor, kind: str) -> PackedWeight:
    values, columns = weight.detach().numpy(), weight.shape[1]
    with np.errstate(all="ignore"):
        parts = pack_in_bands(kind, values, columns, partial(_round, kind))
    largest = float(np.abs(parts["scales"]).max())
    # A scale that was rounded up can take a weight beyond its dtype.
    if not largest * _FARTHEST_CODE[kind] <= lg.finfo(weight.dtype).max:
        raise ValueError(f"quantize: {name} holds NaN, infinity, or values too large for the float16 scales of {kind}")
    if largest < _LEAST_SCALE and values.any():
        notice = f"{name} loses much or all of its precision: its values are too small for the float16 scales of {kind}"
        warnings.warn(f"quantize: {notice}", stacklevel=3)
    return PackedWeight.from_arrays(kind, columns, parts, weight.dtype, weight.device)


def _round(kind: str, rows: NDArray[Any]) -> Parts:
    blocks = np.pad(rows.astype(np.float32), ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(-1, BLOCK)
    farthest = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)  # from zero
    scales = np.abs(farthest) / 127 if kind == "q8_0" else farthest / -8
    scaled = blocks * np.nan_to_num(1 / scales, posinf=0, neginf=0)
    if kind == "q8_0":
        whole = np.trunc(scaled)
        return {kind: whole + np.trunc(2 * (scaled - whole)), "scales": scales}  # halves go away from zero
    codes = np.minimum(scaled + 8.5, 15).astype(np.uint8)
    return {kind: codes[:, : BLOCK // 2] | codes[:, BLOCK // 2 :] << 4, "scales": scales}
