"""The recordings that `jit` keeps for one function."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazygrad.capture.guards import Guards
from lazygrad.capture.replay import Recording
from lazygrad.graph.cache import BoundedCache

MAX_SIGNATURES, MAX_VARIANTS = 64, 8
# Further signatures, whose recordings share a plan. One takes about 250 bytes for each step of its program.
MAX_SIZES, MAX_STEPS = 512, 1_600_000
FORGOTTEN = 8 * MAX_SIZES  # calls after which one of those gives way to another


class Variant(NamedTuple):
    guards: Guards
    recording: Recording
    layout: Any


@dataclass
class _Size:
    variants: list[Variant]
    last_call: int


class Kept:
    def __init__(self) -> None:
        self.signatures: BoundedCache[Hashable, list[Variant]] = BoundedCache(MAX_SIGNATURES)
        self._sizes: dict[Hashable, _Size] = {}  # the one that was used longest ago comes first
        self._calls = 0

    def get(self, key: Hashable) -> list[Variant]:
        """The newest comes first."""
        self._calls += 1
        if (variants := self.signatures.get(key)) is not None:
            return variants
        if (size := self._sizes.pop(key, None)) is None:
            return []
        self._sizes[key], size.last_call = size, self._calls
        return size.variants

    def add(self, key: Hashable, variant: Variant) -> None:
        """Once there are too many sizes, those in use stay. Taking turns would lose each just before its next call."""
        if variants := self.get(key):
            variants[:] = [variant, *variants][:MAX_VARIANTS]
        elif not variant.recording.shares_its_plan or self.signatures.get(key) is not None:
            self.signatures.put(key, [variant])
        else:
            room = min(MAX_SIZES, max(MAX_STEPS // (variant.recording.steps + 1), MAX_SIGNATURES))
            oldest = next(iter(self._sizes), None)
            if len(self._sizes) >= room and self._calls - self._sizes[oldest].last_call > FORGOTTEN:
                del self._sizes[oldest]
            if len(self._sizes) < room or key in self._sizes:
                self._sizes[key] = _Size([variant], self._calls)

    def drop_stale(self) -> None:
        """Those that can never be replayed again. One may hold a whole optimizer."""
        for variants in self.signatures.values():
            _drop_stale(variants)
        # Sizes are many, and go stale together. So they are searched only as far as stale ones are found.
        for key, size in reversed(list(self._sizes.items())):
            if not _drop_stale(size.variants):
                break
            if not size.variants:
                del self._sizes[key]


def _drop_stale(variants: list[Variant]) -> bool:
    """Whether there were any."""
    count = len(variants)
    variants[:] = [variant for variant in variants if variant.guards.may_hold_again()]
    return len(variants) < count
