"""Low-rank adapters: fine-tuning a few small matrices beside frozen weights, which may be quantized."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Iterable
from typing import TypeVar

import lazygrad as lg
from lazygrad import _internal
from lazygrad.nn import _lora_files, init
from lazygrad.nn._lora_files import Adapter
from lazygrad.nn.layers.computed_weight import need_replaceable, set_weight, stored_weight
from lazygrad.nn.layers.linear import Linear
from lazygrad.nn.layers.low_rank_weight import LowRankWeight, without_adapter
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter

__all__ = ["add", "load", "merge", "save"]

_Model = TypeVar("_Model", bound=Module)


def __dir__() -> list[str]:
    return __all__


def add(
    model: _Model, rank: int = 8, alpha: float = 8, targets: str | Iterable[str] = "all-linear", dropout: float = 0.0
) -> _Model:
    """Give Linear layers float32 adapters that change nothing yet, freeze all else, and return `model`.

    A layer then adds `alpha / rank * B(A(dropout(x)))` to its result. `targets` lists the ends of the layers' dotted
    names, as in `["q_proj", "v_proj"]`. A string is a regular expression for whole names, and "all-linear" is every
    Linear layer but an `lm_head`.
    """
    if _adapters("add", model):
        raise ValueError("lora.add: the model has adapters already: merge them first")
    if problem := _lora_files.bad_setting(rank, alpha, dropout):
        raise ValueError(f"lora.add: {problem}")
    adapters = {}
    for name, layer in _targets(model, targets).items():
        (rows, columns), device = layer.weight.shape, layer.weight.device
        a = init.kaiming_uniform_(lg.empty(rank, columns, device=device), a=math.sqrt(5))
        adapters[name] = Adapter(a, lg.zeros(rows, rank, device=device), alpha, dropout)
    need_replaceable("lora.add", model, adapters)
    return _attach(model, adapters)


def save(model: Module, folder: str | os.PathLike[str]) -> None:
    """Write the adapters alone, as a folder that peft loads."""
    weights = _adapters("save", model)
    if not weights:
        raise ValueError("lora.save: the model has no adapters")
    adapters = {name: Adapter(each.lora_A, each.lora_B, each.alpha, each.dropout) for name, each in weights.items()}
    _lora_files.write(folder, model, adapters)


def load(model: _Model, folder: str | os.PathLike[str]) -> _Model:
    """Give `model` the adapters in a folder from `save` or from peft, in place of any that it has, and return it.

    They can be trained further, and all else is frozen. If it raises, the model is unchanged.
    """
    earlier = _adapters("load", model)
    adapters = _lora_files.read(folder, model)
    need_replaceable("lora.load", model, adapters)
    for name in earlier.keys() - adapters.keys():
        set_weight(model.get_submodule(name), stored_weight(earlier[name]))
    return _attach(model, adapters)


def merge(model: _Model) -> _Model:
    """Add each adapter's update to its layer's weight, remove the adapters, and return `model`.

    A layer that was quantized or tied gets a plain weight of its own. The parameters stay frozen.
    """
    weights = _adapters("merge", model)
    if not weights:
        raise ValueError("lora.merge: the model has no adapters")
    for name in list(weights):
        with lg.no_grad():
            merged = weights.pop(name).matrix().realize()  # one at a time, so that each old weight is freed
        set_weight(model.get_submodule(name), Parameter(merged, requires_grad=False))
    return model


def _adapters(action: str, model: Module) -> dict[str, LowRankWeight]:
    """By the name of their layer."""
    if not isinstance(model, Module):
        raise TypeError(f"lora.{action}: expected a module, not {_internal.kind_of(model)}")
    weights = {name: stored_weight(layer) for name, layer in model.named_modules() if isinstance(layer, Linear)}
    return {name: weight for name, weight in weights.items() if isinstance(weight, LowRankWeight)}


def _targets(model: Module, targets: str | Iterable[str]) -> dict[str, Linear]:
    modules = dict(model.named_modules())
    linear = {name: layer for name, layer in modules.items() if isinstance(layer, Linear)}
    unmatched = []
    if targets == "all-linear":
        chosen = [name for name in linear if name.rpartition(".")[2] != "lm_head"]
    elif isinstance(targets, str):
        try:
            pattern = re.compile(targets)
        except re.error as error:
            raise ValueError(f"lora.add: targets={targets!r} is no regular expression ({error})") from None
        chosen = [name for name in linear if any(map(pattern.fullmatch, _lora_files.spellings(model, name)))]
    else:
        targets, chosen = list(targets), []
        for end in targets:
            found = [name for name in modules if f".{_lora_files.hub_name(model, name)}".endswith(f".{end}")]
            if others := [name for name in found if name not in linear]:
                kind = type(modules[others[0]]).__name__
                raise ValueError(f"lora.add: the target {end!r} names {others[0]} ({kind}), which is no Linear layer")
            chosen += found
            unmatched += [] if found else [end]
    if not chosen:
        ends = sorted({name.rpartition(".")[2] for name in linear})
        advice = f"its Linear layers' names end in {', '.join(ends)}: list some" if ends else "it has no Linear layer"
        raise ValueError(f"lora.add: targets={targets!r} matches nothing in {type(model).__name__}; {advice}")
    if unmatched:
        warnings.warn(f"lora.add: no layer's name ends in {', '.join(map(repr, unmatched))}", stacklevel=3)
    return {name: layer for name, layer in linear.items() if name in chosen}


def _attach(model: _Model, adapters: dict[str, Adapter]) -> _Model:
    model.requires_grad_(False).zero_grad()
    for name, (a, b, alpha, dropout) in adapters.items():
        layer = model.get_submodule(name)
        earlier, pair = without_adapter(layer), [Parameter(a), Parameter(b)]
        if isinstance(earlier, LowRankWeight) and earlier.rank == len(a):
            pair = [earlier.lora_A, earlier.lora_B]  # the same objects, since an optimizer may refer to them
            for parameter, value in zip(pair, (a, b), strict=True):
                parameter.data = value.to(parameter.dtype)
                parameter.requires_grad_()
        set_weight(layer, LowRankWeight(stored_weight(earlier), pair[0], pair[1], alpha, dropout))
    return model
