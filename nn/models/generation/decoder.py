"""Running a model a token at a time.

Every shape is fixed and the position is a tensor, so reading a piece of a prompt and making a token are each one `jit`
recording, sampling included. Prompts are padded on the right, to one of a few lengths; what that leaves in the cache
is overwritten before it is read.

A step takes its token from the device too, so it has no arguments, and quick steps are replayed several at a time.

A decoder knows which tokens its cache holds, and reads a prompt only from where it departs from those.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn.models.generation.cache import Cache
from lazygrad.nn.models.generation.language_model import CacheShape, LanguageModel
from lazygrad.nn.models.generation.sampling import Method, Sampler, assign

PIECE = 1024  # the most tokens of a prompt that are read at once, which bounds the memory for it
RUN = 4  # steps that go to the device together, if they are quick. It is a power of two
QUICK_SECONDS = 0.002  # for a step. A slower one hides the host's work, and would make a stream jerky in runs
_PADDING = -1  # in the host's record of a row


class Spec(NamedTuple):
    """What a decoder is built for."""

    cache: CacheShape
    batch: int
    capacity: int
    ragged: bool  # whether the prompts differ in length
    method: Method


def bucket(length: int, least: int, most: int) -> int:
    """Round a length up to a power of two, from 128 on to a multiple of that, and from 1,024 on by up to a quarter."""
    power = 1 << (length - 1).bit_length()
    step = max(min(power, 128), power // 8)
    return min(max(-(-length // step) * step, least), most)


class _Steps:
    """The functions that are recorded, and the tensors that last from one token to the next."""

    def __init__(self, model: LanguageModel, spec: Spec) -> None:
        self.cache = Cache(model, spec.cache, spec.batch, spec.capacity, spec.ragged)
        # The token of slot i is in column i % RUN. Unlike a shift, that needs no second buffer.
        self.latest = lg.zeros(spec.batch, RUN, dtype=lg.int32, device=spec.cache.device)
        # Each entry is `position`. In the shape of `latest`, it moves on in the kernel that writes that.
        self.positions = lg.zeros_like(self.latest)
        self.sampler = Sampler(spec.method, spec.batch, spec.capacity, spec.cache.device)

    @property
    def position(self) -> Tensor:
        """The slot of the newest token."""
        return self.positions[0, 0]

    @lg.no_grad()
    def read_prompt(self, ids: Tensor) -> Tensor:
        """Fill the cache from the start, and choose the token that follows slot `position`."""
        return self._choose(self.cache.fill(ids).narrow(1, self.position, 1))

    @lg.no_grad()
    def read_piece(self, ids: Tensor, start: Tensor) -> None:
        """Fill the cache from slot `start` on."""
        self.cache.extend(ids, start)

    @lg.no_grad()
    def read_last_piece(self, ids: Tensor, start: Tensor) -> Tensor:
        """Fill the cache from slot `start` on, and choose the token that follows slot `position`."""
        return self._choose(self.cache.extend(ids, start).narrow(1, self.position - start, 1))

    @lg.no_grad()
    def advance(self) -> Tensor:
        """Put the newest token in its slot, and choose another. It is queued before the host can see NO_TOKEN."""
        token = self.latest.narrow(1, self.position & (RUN - 1), 1)
        return self._choose(self.cache.extend(token.clamp(min=0), self.position))

    def _choose(self, last: Tensor) -> Tensor:
        """It gives a copy of `latest`, for the host to read while the next steps change that."""
        token = self.sampler.choose(self.cache.model._head(last[:, 0]), self.position)
        is_newest = lg.arange(RUN, dtype=lg.int32, device=token.device) == self.positions.add_(1) & (RUN - 1)
        return self.latest.copy_(lg.where(is_newest, token.int(), self.latest)).long()


class Decoder:
    """A cache with its recordings, and the host's record of what is in it."""

    def __init__(self, model: LanguageModel, spec: Spec) -> None:
        self.spec = spec
        self._steps = _Steps(model, spec)
        self.sampler = self._steps.sampler
        self.nbytes = 2 * sum(keys.nbytes for keys in self._steps.cache.keys)
        self._advance = lg.jit(self._steps.advance)
        self._is_quick = False
        self._readers: dict[tuple[object, int], Callable[..., Any]] = {}  # by function and padded length
        self._tokens = np.zeros((spec.batch, spec.capacity + 1), np.int64)  # of each slot, and the one that follows
        self._filled = 0  # the slots that are known to hold those tokens
        self._index_errors = 0  # the device's count when they were filled

    def forget(self) -> None:
        self._filled = 0

    @lg.no_grad()
    def take_over(self, other: Decoder) -> None:
        """Copy what another decoder of the same model and batch size has read."""
        slots = min(self.spec.capacity, other.spec.capacity)
        if other._filled and other.spec.cache == self.spec.cache:
            ours, theirs = ((*each._steps.cache.keys, *each._steps.cache.values) for each in (self, other))
            for target, source in zip(ours, theirs, strict=True):
                target[:, :, :slots].copy_(source[:, :, :slots])
            lg.realize(*ours)
            self._tokens[:, :slots] = other._tokens[:, :slots]
            self._filled, self._index_errors = min(other._filled, slots), other._index_errors

    def decode(self, prompts: Sequence[Sequence[int]], count: int) -> Iterator[list[int]]:
        """The next token of each row, `count` times, or fewer if the cache is spoiled and must be filled again."""
        device, longest = self.spec.cache.device, max(map(len, prompts))
        errors = lg.stats(device).index_errors
        if errors != self._index_errors:
            self._filled, self._index_errors = 0, errors
        ready, slots = self._read_prompts(prompts, longest), range(longest, longest + 1)
        while slots:
            start, left = time.perf_counter(), longest + count - slots.stop
            steps = RUN if self._is_quick and left >= RUN else min(left, 1)
            queued = lg.replay(self._advance, steps) if steps else ready  # keeps the device busy while the host reads
            latest = ready.tolist()
            if lg.stats(device).index_errors != errors:
                return  # someone else's bad index may have left a hole in the cache
            if slots.start > longest:  # or the wait was for the prompt
                self._is_quick = time.perf_counter() - start < QUICK_SECONDS * len(slots)
            for slot in slots:
                tokens = [row[slot % RUN] for row in latest]
                self._tokens[:, slot] = tokens
                self._filled = slot
                yield tokens
            ready, slots = queued, range(slots.stop, slots.stop + steps)

    def _read_prompts(self, prompts: Sequence[Sequence[int]], longest: int) -> Tensor:
        steps, capacity = self._steps, self.spec.capacity
        tokens = np.zeros_like(self._tokens)
        for row, prompt in zip(tokens, prompts, strict=True):
            row[: longest - len(prompt)] = _PADDING
            row[longest - len(prompt) : longest] = prompt
        # The last token is always read, since its logits are not kept.
        start = self._filled = _common_slots(tokens, self._tokens, min(self._filled, longest - 1))
        self._tokens = tokens
        steps.positions.add_(longest - 1 - steps.positions)  # in its own buffer, to which every layer is bound
        if self.spec.ragged:
            assign(steps.cache.padding, [[longest - len(prompt)] for prompt in prompts])
        while longest - start > PIECE:
            self._read(steps.read_piece, start, PIECE)
            lg.synchronize(self.spec.cache.device)  # or Ctrl-C would leave the whole prompt queued
            start += PIECE
        length = bucket(longest - start, 16, capacity)
        start = min(start, capacity - length)  # where the padding would not fit, some tokens are read again
        chosen: Tensor = self._read(steps.read_last_piece if start else steps.read_prompt, start, length)
        return chosen

    def _read(self, function: Callable[..., Any], start: int, length: int) -> Any:
        self._filled = min(self._filled, start)
        if (function, length) not in self._readers:
            self._readers[function, length] = lg.jit(function)
        device, reader = self.spec.cache.device, self._readers[function, length]
        ids = lg.tensor(self._tokens[:, start : start + length].clip(min=0), device=device)
        if function == self._steps.read_prompt:
            return reader(ids)
        return reader(ids, lg.tensor(start, dtype=lg.int32, device=device))


def _common_slots(a: NDArray[np.int64], b: NDArray[np.int64], most: int) -> int:
    """How many slots from the start hold the same tokens in every row."""
    differing = np.flatnonzero((a[:, :most] != b[:, :most]).any(axis=0))
    return int(differing[0]) if len(differing) else most
