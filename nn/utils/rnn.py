"""Batches of sequences of different lengths, for the recurrent layers. The lengths are read on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor, _internal

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """The first element of every sequence, then the second of those that have one, and so on, longest first.

    `batch_sizes` counts the elements of each step. `sorted_indices` gives each sequence's place in the batch, and
    `unsorted_indices` is its inverse. Both are None if the batch was in order.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """With `data.to(...)` as its data."""
        data = self.data.to(*args, **kwargs)
        orders = [None if order is None else order.to(data.device) for order in self[2:]]
        return PackedSequence(data, self.batch_sizes, *orders)


def _from_host(values: NDArray[Any], device: str | lg.device) -> Tensor:
    tensor = lg.tensor(values, device=device)
    vars(tensor)["_on_host"] = values
    return tensor


def on_host(tensor: Tensor) -> NDArray[Any]:
    """The counts or the order of a packed sequence. `jit` allows no read, so there it must have been packed inside."""
    known: NDArray[Any] | None = vars(tensor).get("_on_host")
    return known if known is not None and _internal.is_recording() else tensor.numpy()


def _is_present(batch_sizes: NDArray[Any]) -> NDArray[np.bool_]:
    """For each step and each sequence, whether it has an element."""
    return np.asarray(np.arange(batch_sizes[0]) < batch_sizes[:, None])


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """A (steps, batch, ...) input without its padding. With `enforce_sorted`, the lengths must not increase."""
    name = "pack_padded_sequence"
    _internal.need_tensors(name, input)
    x = input.transpose(0, 1) if batch_first else input
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else [int(n) for n in lengths], np.int64)
    if x.ndim < 2 or not x.numel() or counts.shape != (x.shape[1],):
        raise RuntimeError(f"{name}: {counts.size} lengths do not match an input of shape {tuple(input.shape)}")
    if counts.min() < 1 or counts.max() > len(x):
        raise RuntimeError(f"{name}: each length must be from 1 to {len(x)}, not {counts.min()} to {counts.max()}")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(f"{name}: the lengths must not increase, unless you pass enforce_sorted=False")
    order = np.argsort(-counts, kind="stable")
    batch_sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    steps, ranks = _is_present(batch_sizes).nonzero()
    data = x.flatten(0, 1).index_select(0, lg.tensor(steps * len(order) + order[ranks], device=x.device))
    orders = [] if enforce_sorted else [_from_host(each, x.device) for each in (order, np.argsort(order))]
    return PackedSequence(data, _from_host(batch_sizes, "numpy"), *orders)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The reverse of `pack_padded_sequence`: the padded batch in its first order, and the lengths."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"pad_packed_sequence: expected a PackedSequence, not {type(sequence).__name__}")
    data, present = sequence.data, _is_present(on_host(sequence.batch_sizes))
    longest, batch = present.shape
    steps = longest if total_length is None else total_length
    if steps < longest:
        raise ValueError(f"pad_packed_sequence: total_length {steps} is below the longest sequence's {longest}")
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value)
    padded = padded.index_copy(0, lg.tensor(np.flatnonzero(present), device=data.device), data)
    padded, lengths = padded.unflatten(0, (steps, batch)), present.sum(0)
    if (order := sequence.unsorted_indices) is not None:
        padded, lengths = padded.index_select(1, order), lengths[on_host(order)]
    return padded.transpose(0, 1) if batch_first else padded, lg.tensor(lengths, device="numpy")


def pad_sequence(
    sequences: Tensor | Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Tensors of shape (length, ...) as one of (longest, batch, ...), filled up on the "right" or the "left"."""
    parts = list(sequences)
    _internal.need_tensors("pad_sequence", *parts)
    if not parts:
        raise RuntimeError("pad_sequence: the list of sequences is empty")
    if padding_side not in ("right", "left"):
        raise RuntimeError(f"pad_sequence: padding_side must be 'right' or 'left', not {padding_side!r}")
    rows, lengths = lg.cat(parts).to(parts[0].dtype), np.array([len(part) for part in parts])
    longest = int(lengths.max())
    present = np.arange(longest) < lengths[:, None]
    places = np.flatnonzero(present if padding_side == "right" else present[:, ::-1])
    padded = rows.new_full((present.size, *rows.shape[1:]), padding_value)
    padded = padded.index_copy(0, lg.tensor(places, device=rows.device), rows).unflatten(0, present.shape)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """`pack_padded_sequence` of a list of tensors of shape (length, ...)."""
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
