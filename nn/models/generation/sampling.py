"""Choosing the next token from logits, on the device.

The settings and the random numbers are tensors, so one recording serves every temperature and seed. A token is
drawn by finding where a uniform number falls among the cumulative weights, which takes one number for each token.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor

NO_TOKEN = -1  # chosen where the logits are not finite. The host reads the token anyway, so the check costs nothing


@dataclass(frozen=True)
class Options:
    """The options of `generate`, checked."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    eos_token_id: int | None = None
    window_stride: int | None = None
    use_cache: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        for name, least in (("top_k", 0), ("seed", 0), ("eos_token_id", 0), ("window_stride", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of {least} or more, not {value!r}")


class Method(NamedTuple):
    """The part of the options that decides which ops run."""

    vocabulary: int
    greedy: bool
    candidates: int | None  # how many of the likeliest tokens to sort, or None to sort nothing
    nucleus: bool
    penalized: bool

    @classmethod
    def of(cls, options: Options, vocabulary: int) -> Method:
        penalized = options.repetition_penalty != 1
        if options.temperature == 0 or options.top_k == 1:
            return cls(vocabulary, True, None, False, penalized)
        nucleus = options.top_p < 1
        candidates = min(int(options.top_k or vocabulary), vocabulary)
        return cls(vocabulary, False, candidates if nucleus or candidates < vocabulary else None, nucleus, penalized)


class Draws:
    """A uniform number for each new token. Each row has a generator of its own, so it draws alike in any batch."""

    def __init__(self, seed: int | None, method: Method, rows: int) -> None:
        if seed is None:
            seed = 0 if method.greedy else int(lg.randint(0, 2**31 - 1, (), device="numpy").item())
        self._generators = [np.random.default_rng(seed + row) for row in range(rows)]
        self._unused = np.zeros((rows, 0), np.float32)

    def peek(self, count: int) -> NDArray[np.float32]:
        """The (rows, count) numbers of the next tokens. They come again until they are used."""
        missing = max(count - self._unused.shape[1], 0)
        more = np.stack([generator.random(missing, np.float32) for generator in self._generators])
        self._unused = np.concatenate([self._unused, more], axis=1)
        return self._unused[:, :count]

    def use_one(self) -> None:
        self._unused = self._unused[:, 1:]


class Sampler:
    """Picks a token for each of `batch` rows, at positions below `capacity`."""

    def __init__(self, method: Method, batch: int, capacity: int, device: lg.device) -> None:
        self._method = method
        self._sharpness, self._top_p, self._penalty = (lg.ones((), device=device) for _ in range(3))
        self._draws = lg.zeros(batch, capacity, device=device)
        self._seen = lg.zeros(batch, method.vocabulary, dtype=lg.int32, device=device)

    def prepare(self, options: Options, texts: Sequence[Sequence[int]], first: int, draws: NDArray[np.float32]) -> None:
        """Get ready to continue `texts`, with a column of uniform `draws` for each position from `first` on."""
        if not self._method.greedy:
            placed = np.zeros(self._draws.shape, np.float32)
            placed[:, first : first + draws.shape[1]] = draws
            assign(self._draws, placed)
            assign(self._sharpness, min(1 / options.temperature, 1e30))
        if self._method.nucleus:
            assign(self._top_p, max(options.top_p, 1e-30))
        if self._method.penalized:
            seen = np.zeros(self._seen.shape, np.int32)
            for row, text in zip(seen, texts, strict=True):
                row[[token for token in text if token < len(row)]] = 1
            assign(self._seen, seen)
            assign(self._penalty, options.repetition_penalty)

    def choose(self, logits: Tensor, position: Tensor) -> Tensor:
        """The (batch, 1) tokens that follow `position`, from its float32 (batch, vocabulary) logits."""
        method = self._method
        logits = logits[:, : method.vocabulary]
        if method.penalized:
            discouraged = lg.where(logits < 0, logits * self._penalty, logits / self._penalty)
            logits = lg.where(self._seen > 0, discouraged, logits)
        best, token = logits.max(1, keepdim=True) if method.greedy else self._draw(logits, position)
        token = token.masked_fill(~best.isfinite(), NO_TOKEN)  # a NaN anywhere counts as the largest
        if method.penalized:
            self._seen.masked_fill_(lg.arange(method.vocabulary, device=token.device) == token, 1)
        return token

    def _draw(self, logits: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The largest logit of each row, and its drawn token."""
        tokens = None
        if self._method.candidates is None:
            best = logits.amax(1, keepdim=True)
        else:
            logits, tokens = logits.topk(self._method.candidates, dim=1)
            best = logits[:, :1]
        weights = ((logits - best) * self._sharpness).exp()
        running = weights.cumsum(1)
        allowed, total = weights > 0, running[:, -1:]
        if self._method.nucleus:  # the fewest tokens whose weights reach top_p of the total
            allowed = allowed & (running - weights < total * self._top_p)
            total = (running * allowed).amax(1, keepdim=True)
        reached = allowed & (running >= total * self._draws.narrow(1, position, 1))
        place = reached.int().argmax(1, keepdim=True)  # the first of equals
        return best, place if tokens is None else tokens.gather(1, place)


def assign(tensor: Tensor, values: Any) -> None:
    """Upload new values for a tensor that recordings refer to."""
    tensor.copy_(lg.tensor(np.asarray(values), dtype=tensor.dtype, device=tensor.device))
