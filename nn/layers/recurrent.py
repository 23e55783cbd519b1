"""Recurrent layers, and the cells that take one step of each.

A layer multiplies the inputs of all steps by their weight in one product. Only the state's product is in the loop.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn import functional as F
from lazygrad.nn import init
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter
from lazygrad.nn.utils.rnn import PackedSequence, on_host

State = tuple[Tensor, ...]  # the output comes first, and an LSTM's cell after it

_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class _Weights(NamedTuple):
    """Those of one layer in one direction, in the order of their state dict."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def _step(mode: str, from_input: Tensor, state: State, weights: _Weights) -> State:
    """The next state. `from_input` is the input after its own weight and bias."""
    from_state = F.linear(state[0], weights.weight_hh, weights.bias_hh)
    if mode == "GRU":
        (reset, update, new), (reset_h, update_h, new_h) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        candidate = (new + (reset + reset_h).sigmoid() * new_h).tanh()
        return (candidate + (update + update_h).sigmoid() * (state[0] - candidate),)
    if mode == "LSTM":
        write, forget, candidate, show = (from_input + from_state).chunk(4, -1)
        cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        output = show.sigmoid() * cell.tanh()
        return output if weights.weight_hr is None else F.linear(output, weights.weight_hr), cell
    return ((from_input + from_state).relu() if mode == "RNN_RELU" else (from_input + from_state).tanh(),)


def _run(
    mode: str, rows: Tensor, batch_sizes: list[int], state: State, weights: _Weights, reverse: bool
) -> tuple[Tensor, State]:
    """The outputs and the last state. `rows` holds `batch_sizes[t]` inputs for each step, as a packed sequence does."""
    if mode != "GRU" and weights.bias_ih is not None and weights.bias_hh is not None:
        # The two are only ever added, and this saves each step a sum for the gradient.
        weights = weights._replace(bias_ih=weights.bias_ih + weights.bias_hh, bias_hh=None)
    steps = F.linear(rows, weights.weight_ih, weights.bias_ih).split(batch_sizes)
    outputs = []
    for from_input in reversed(steps) if reverse else steps:
        running = len(from_input)
        if running == len(state[0]):
            state = _step(mode, from_input, state, weights)
            outputs.append(state[0])
        else:  # the sequences that are too short for this step keep their state
            new = _step(mode, from_input, tuple(part[:running] for part in state), weights)
            state = tuple(lg.cat([part, old[running:]]) for part, old in zip(new, state, strict=True))
            outputs.append(new[0])
    return lg.cat(outputs[::-1] if reverse else outputs), state


def _mode(name: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{name}: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.bias = mode, input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, proj_size: int, **options: Any) -> None:
        rows = _GATES[self.mode] * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs)}
        shapes["weight_hh"] = (rows, proj_size or self.hidden_size)
        if self.bias:
            shapes["bias_ih"] = shapes["bias_hh"] = (rows,)
        if proj_size:
            shapes["weight_hr"] = (proj_size, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(lg.empty(shape, **options)))

    def _weights(self, suffix: str) -> _Weights:
        weights: list[Any] = [getattr(self, name + suffix, None) for name in _Weights._fields]
        return _Weights(*weights)

    def reset_parameters(self) -> None:
        """Draw every weight and bias uniformly from ±1/sqrt(hidden_size)."""
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0.0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _first_state(self, input: Tensor, hx: Any, outer: Sequence[int], proj_size: int = 0) -> State:
        """`hx` as a tuple, or zeros for None. `outer` is the shape of each part, less its last dimension."""
        name = type(self).__name__
        if input.shape[-1] != self.input_size:
            raise RuntimeError(f"{name}: input_size is {self.input_size}, but the input has shape {tuple(input.shape)}")
        widths = (proj_size or self.hidden_size, self.hidden_size) if self.mode == "LSTM" else (self.hidden_size,)
        if hx is None:
            return tuple(_internal.autocasted(input.new_zeros(*outer, width)) for width in widths)
        if self.mode == "LSTM" and (not isinstance(hx, tuple | list) or len(hx) != 2):
            raise RuntimeError(f"{name}: the state must be a pair of tensors (h, c), not a {type(hx).__name__}")
        state = tuple(hx) if self.mode == "LSTM" else (hx,)
        _internal.need_tensors(name, *state)
        for part, width in zip(state, widths, strict=True):
            if part.shape != (*outer, width):
                raise RuntimeError(
                    f"{name}: the state has shape {tuple(part.shape)}, where {(*outer, width)} is needed"
                )
        return state

    def _as_given(self, state: State) -> Any:
        return state if self.mode == "LSTM" else state[0]

    def _shown(self, **usual: object) -> str:
        changed = [f"{name}={getattr(self, name)}" for name, value in usual.items() if getattr(self, name) != value]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class RNNBase(_Recurrent):
    """The base class of `RNN`, `LSTM` and `GRU`. A call takes an input and a state, and gives outputs and a state.

    The input is (steps, batch, input_size), that with `batch_first` or with no batch, or a `PackedSequence`. The state
    is (num_layers * directions, batch, hidden_size), and zeros if it is not given.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        name = type(self).__name__
        if mode not in _GATES:
            raise ValueError(f"{name}: mode must be one of {', '.join(_GATES)}, not {mode!r}")
        for role, size in (("input_size", input_size), ("hidden_size", hidden_size), ("num_layers", num_layers)):
            if not hasattr(size, "__index__"):
                raise TypeError(f"{name}: {role} must be an integer, not {type(size).__name__}")
            if size < 1:
                raise ValueError(f"{name}: {role} must be 1 or more, not {size}")
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be a probability, not {dropout}")
        if dropout and num_layers == 1:
            warnings.warn(f"{name}: dropout acts between layers, so it does nothing with num_layers=1", stacklevel=3)
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"{name}: proj_size must be from 0 to below hidden_size {hidden_size}, not {proj_size}")
        super().__init__(mode, input_size, hidden_size, bias)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            inputs = len(suffixes) * (proj_size or hidden_size) if layer else input_size
            for suffix in suffixes:
                self._add_weights(suffix, inputs, proj_size, device=device, dtype=dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer in each direction."""
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[weight for weight in self._weights(suffix) if weight is not None] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """A speed hint, which is ignored."""

    def _through_layers(self, rows: Tensor, batch_sizes: list[int], state: State) -> tuple[Tensor, State]:
        if _internal.autocasted(rows).dtype is not _internal.autocasted(weight := self.weight_ih_l0).dtype:
            given = f"the input is {rows.dtype.name} and the weights are {weight.dtype.name}"
            raise _internal.hinted(ValueError(f"{type(self).__name__}: {given}: use to()"), rows)
        firsts, lasts = zip(*[part.unbind() for part in state], strict=True), []
        for layer in range(self.num_layers):
            if layer:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                output, last = _run(self.mode, rows, batch_sizes, next(firsts), self._weights(suffix), direction == 1)
                outputs.append(output)
                lasts.append(last)
            rows = lg.cat(outputs, 1)
        return rows, tuple(lg.stack(parts) for parts in zip(*lasts, strict=True))

    def _on_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        sizes = on_host(input.batch_sizes).tolist()
        if input.data.ndim != 2:
            raise RuntimeError(f"{type(self).__name__}: packed data must be a matrix, not {tuple(input.data.shape)}")
        state = self._first_state(input.data, hx, (self._count(), sizes[0]), self.proj_size)
        rows, state = self._through_layers(input.data, sizes, _reordered(state, input.sorted_indices))
        return input._replace(data=rows), _reordered(state, input.unsorted_indices)

    def _count(self) -> int:
        return self.num_layers * len(self._suffixes(0))

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            packed, state = self._on_packed(input, hx)
            return packed, self._as_given(state)
        name = type(self).__name__
        _internal.need_tensors(name, input)
        if input.ndim not in (2, 3):
            raise ValueError(f"{name}: needs an input of 2 or 3 dimensions, not shape {tuple(input.shape)}")
        is_swapped = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if is_swapped else input
        if not len(x):
            raise RuntimeError(f"{name}: an input of shape {tuple(input.shape)} has no steps")
        steps, *batch, _ = x.shape
        state = self._first_state(input, hx, (self._count(), *batch), self.proj_size)
        state = tuple(part if batch else part.unsqueeze(1) for part in state)
        rows, state = self._through_layers(x.flatten(0, -2), [math.prod(batch)] * steps, state)
        output = rows.unflatten(0, (steps, *batch))
        state = tuple(part if batch else part.squeeze(1) for part in state)
        return output.transpose(0, 1) if is_swapped else output, self._as_given(state)

    def extra_repr(self) -> str:
        return self._shown(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


class RNN(RNNBase):
    """Layers whose next state is tanh, or with `nonlinearity="relu"` ReLU, of a linear map of the input and state."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(_mode("RNN", nonlinearity), input_size, hidden_size, *settings, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory. Its state is a pair (h, c). With `proj_size`, h and the outputs have that width."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__("LSTM", input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(RNNBase):
    """Gated recurrent units."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *settings, device=device, dtype=dtype)


class _Cell(_Recurrent):
    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool, **options: Any) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, 0, **options)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        name, weights = type(self).__name__, self._weights("")
        _internal.need_tensors(name, input)
        if input.ndim not in (1, 2):
            raise ValueError(f"{name}: needs an input of 1 or 2 dimensions, not shape {tuple(input.shape)}")
        state = self._first_state(input, hx, input.shape[:-1])
        return self._as_given(_step(self.mode, F.linear(input, weights.weight_ih, weights.bias_ih), state, weights))

    def extra_repr(self) -> str:
        return self._shown(bias=True)


class RNNCell(_Cell):
    """One step of one layer of `RNN`: a call takes a (batch, input_size) input and a state, and gives the next."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        super().__init__(_mode("RNNCell", nonlinearity), input_size, hidden_size, bias, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity

    def extra_repr(self) -> str:
        return self._shown(bias=True, nonlinearity="tanh")


class LSTMCell(_Cell):
    """As `RNNCell`, for `LSTM`. The state is a pair (h, c)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device=device, dtype=dtype)


class GRUCell(_Cell):
    """As `RNNCell`, for `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device=device, dtype=dtype)
