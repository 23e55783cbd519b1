"""What all optimizers share: parameter groups, state, and a step that `jit` can replay.

An update rule has two halves. `_coefficients` works on the host, and turns a group's settings and a step count into
numbers; `jit` calls it again at each replay, so schedules work. `_update` applies those numbers, as 0-d tensors, to
one parameter with in-place ops.

A `GradScaler` skips a step without the host knowing. So from a parameter's first step under one, its `state["step"]` is
a 0-d tensor. Those of parameters that have always stepped together are views of one vector, which one op advances. The
rule then runs on copies, and the device chooses between those and the old values.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.parameter import clear_gradients

Group = dict[str, Any]
State = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]

# In a state whose step is a tensor: the count at which each of its tensors was made. While the count is still that,
# every step since has been skipped, and the tensor stands for one that does not exist yet.
_MADE_AT = "_made_at"


class Optimizer:
    """The base class of optimizers. `params` holds tensors, or dicts of "params" and the settings that differ for them.

    `param_groups` may be edited between steps, and `state` maps each parameter to what is kept for it.
    """

    _needed_state: tuple[str, ...] = ()  # what a parameter's state holds from its first step on
    _getters_for_jit: ClassVar = {"state_dict": "param_groups"}

    def __init__(self, params: Params, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or dicts, not one tensor")
        self.defaults = dict(defaults)
        self.state: defaultdict[Tensor, State] = defaultdict(dict)
        self.param_groups: list[Group] = []
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("the optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own. A parameter listed twice in it is updated once."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must come in a list, not a set, whose order changes from run to run")
        params = {id(param): param for param in ([given] if isinstance(given, Tensor) else given)}
        for param in params.values():
            if not isinstance(param, Tensor):
                raise TypeError(f"an optimizer can only update tensors, not {_internal.kind_of(param)}")
            if not param.is_leaf:
                raise ValueError("cannot optimize a tensor that is computed from others; detach it first")
        if any(id(param) in params for param in self._parameters()):
            raise ValueError("some parameters appear in more than one parameter group")
        group = {**self.defaults, **param_group, "params": list(params.values())}
        self._check(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _tensors(self) -> tuple[object, ...]:
        """The parameters of each group, and the tensors of the state."""
        kept = [value for state in self.state.values() for value in state.values() if isinstance(value, Tensor)]
        return *[tuple(group["params"]) for group in self.param_groups], *kept

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        _internal.guard("an optimizer's tensors", self._tensors)
        clear_gradients(self._parameters(), set_to_none)

    # What an update rule defines

    def _check(self, group: Group) -> None:
        """Raise ValueError if a setting is out of range."""

    def _variant(self, group: Group) -> tuple[object, ...]:
        """All the settings that choose which ops `_update` runs. Recipes and `jit` repeat those while these stay."""
        return ()

    def _coefficients(self, group: Group, step: int) -> Sequence[float]:
        """The numbers that update number `step` needs, counting from 1."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def _uncounted_coefficients(self, group: Group) -> Sequence[float]:
        """What the host can give when the count is on the device. A rule that uses the count defines this."""
        return self._coefficients(group, 1)

    def _counted(self, coefficients: Sequence[Tensor], step: Tensor) -> Sequence[Tensor]:
        """Make those into what `_coefficients` would give for update number `step`, for a vector of steps."""
        return coefficients

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group, coefficients: Sequence[Tensor]) -> None:
        """Change `param` and `state` in place, first adding to `state` the tensors that it lacks."""
        raise NotImplementedError

    # Stepping

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, is called first and its result returned."""
        loss = None
        if closure is not None:
            with lg.enable_grad():
                loss = closure()
        self._step_groups()
        return loss

    @lg.no_grad()  # Ctrl-C can skip the end of a `with` block, but not a decorator's
    @_internal.locked
    def _step_groups(self, skip: Tensor | None = None) -> None:
        """Where the 0-d `skip` is true, nothing changes."""
        _internal.guard("an optimizer's tensors", self._tensors)
        had = {param: tuple(self.state[param]) for param in self._parameters() if param.grad is not None}
        tensors = [
            value for param in had for value in (param, *self.state[param].values()) if isinstance(value, Tensor)
        ]
        advanced: dict[Tensor, int | Tensor] = {}  # the step that each parameter was at

        def retreat() -> None:
            for param, step in advanced.items():
                state = self.state[param]
                state["step"] = step
                for name in set(state).difference(had[param], ["step"] if isinstance(step, Tensor) or step else []):
                    del state[name]

        changed: list[Tensor] = []
        with _internal.no_collection(), _internal.all_or_nothing(tensors, retreat):
            for index, group in enumerate(self.param_groups):
                cohorts = defaultdict(list)
                for param in group["params"]:
                    if param in had:
                        cohort = _cohort_of(self.state[param].get("step", 0))
                        cohorts[cohort, param.device, state_dtype(param)].append(param)
                for (step, _, _), params in cohorts.items():
                    if skip is None and step is not None and not isinstance(step, Tensor):
                        changed += self._step_cohort(index, params, advanced)
                    else:
                        advanced.update({param: self.state[param].get("step", 0) for param in params})
                        changed += self._step_cohort_unless(skip, index, params)
            _internal.realize_step(changed)

    def _step_cohort(self, index: int, params: list[Tensor], advanced: dict[Tensor, int | Tensor]) -> list[Tensor]:
        """Update parameters of one group that share a device, a precision and a step. Returns what it changed."""

        def in_step() -> bool:
            steps = {self.state[param].get("step") for param in params}
            return len(steps) == 1 and None not in steps

        def advance() -> Sequence[float]:
            step = self.state[params[0]].get("step", 0) + 1
            numbers = self._coefficients(self.param_groups[index], step)
            for param in params:
                advanced[param] = step - 1
                self.state[param]["step"] = step
            return numbers

        _internal.note_settings(self.param_groups[index])
        coefficients = _internal.fresh_scalars(advance, params[0].device, state_dtype(params[0]))
        _internal.guard("an optimizer's options", lambda: (in_step(), self._variant(self.param_groups[index])))
        return self._update_all(params, self.param_groups[index], coefficients)

    def _update_all(self, params: list[Tensor], group: Group, coefficients: Sequence[Tensor]) -> list[Tensor]:
        """`_update` for each. A recipe is faster but adds no state, so it serves only states that lack nothing."""

        def update(param: Tensor, grad: Tensor, *others: Tensor) -> None:
            stand_ins = dict(zip(kept, others, strict=False))
            self._update(param, grad, state | stand_ins, group, others[len(kept) :])

        rule: tuple[object, ...] = type(self), self._variant(group)
        changed, complete = list(params), set()
        for param in params:
            state, grad = self.state[param], param.grad
            assert grad is not None
            kept = _tensors_in(state)
            kind = tuple(state), tuple(kept)
            if kind in complete:
                _internal.update_by_recipe((rule, kind), update, [param, grad, *kept.values(), *coefficients])
            else:
                self._update(param, grad, state, group, coefficients)
                kept = _tensors_in(state)
                complete.add((tuple(state), tuple(kept)))
            changed += kept.values()
        return changed

    def _step_cohort_unless(self, skip: Tensor | None, index: int, params: list[Tensor]) -> list[Tensor]:
        """The same, with the count on the device."""
        device, dtype, group = params[0].device, state_dtype(params[0]), self.param_groups[index]
        skip = lg.zeros((), dtype=lg.bool, device=device) if skip is None else skip.to(device)
        counts = self._own_counts(params)
        before = counts.clone()
        _internal.note_settings(group)
        numbers = _internal.fresh_scalars(lambda: self._uncounted_coefficients(self.param_groups[index]), device, dtype)
        _internal.guard("an optimizer's options", lambda: self._variant(self.param_groups[index]))
        for_all = self._counted(numbers, (counts + 1).to(dtype))
        changed = [counts, skip]
        for place, param in enumerate(params):
            coefficients = [each[place] if each.ndim else each for each in for_all]
            state, grad = self.state[param], param.grad
            assert grad is not None
            new_param = param.clone()
            new_state = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
            self._update(new_param, grad, new_state, group, coefficients)
            changed.append(param.copy_(lg.where(skip, param, new_param)))
            for name, new in new_state.items():
                if name == "step" or not isinstance(new, Tensor):
                    continue
                if state.get(name) is None:
                    state[name] = lg.zeros_like(new)
                    state[_MADE_AT] = state[_MADE_AT] | {name: before[place]}
                changed.append(state[name].copy_(lg.where(skip, state[name], new)))
        counts.add_(~skip)
        return changed

    def _own_counts(self, params: list[Tensor]) -> Tensor:
        """The vector on a cohort's device whose elements are its steps, and no other parameter's."""
        steps, device = [self.state[param].get("step", 0) for param in params], params[0].device
        counts = _cohort_of(steps[0])
        if isinstance(counts, Tensor) and counts.device == device and _are_elements(steps, counts):
            return counts
        if isinstance(steps[0], Tensor):
            counts = lg.stack([step.reshape(()).to(device, lg.int32) for step in steps])
        else:
            counts = lg.full((len(params),), steps[0], dtype=lg.int32, device=device)
        for place, param in enumerate(params):
            self.state[param]["step"] = counts[place]
            self.state[param].setdefault(_MADE_AT, {})
        return counts

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with parameters numbered in order. Its tensors are the optimizer's own."""
        numbers = {id(param): number for number, param in enumerate(self._parameters())}
        states = {numbers[id(p)]: _as_saved(self.state[p]) for p in self._parameters() if p in self.state}
        return {
            "state": {number: state for number, state in states.items() if state},
            "param_groups": [{**g, "params": [numbers[id(p)] for p in g["params"]]} for g in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of the state and settings that `state_dict()` gave. If it raises, nothing has changed."""
        saved_groups = state_dict["param_groups"]
        saved_sizes, sizes = ([len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups))
        if saved_sizes != sizes:
            raise ValueError(f"the saved parameter groups have sizes {saved_sizes}, but this optimizer's have {sizes}")
        numbers = [number for group in saved_groups for number in group["params"]]
        state = {
            param: {name: _restore(name, value, param) for name, value in state_dict["state"][number].items()}
            for number, param in zip(numbers, self._parameters(), strict=True)
            if number in state_dict["state"]
        }
        for param, saved_state in state.items():
            # A subclass with its own `step` may keep other state, and before the first step none is needed.
            is_needed = type(self).step is Optimizer.step and saved_state and saved_state.get("step") != 0
            for name in self._needed_state if is_needed else ():
                if not isinstance(saved_state.get(name), Tensor) or saved_state[name].shape != param.shape:
                    lack = f"the saved state has no {name} of shape {tuple(param.shape)}"
                    raise ValueError(f"{lack}: it is damaged, or belongs to another kind of optimizer")
        settings = [copy.deepcopy(dict(saved)) for saved in saved_groups]
        self.state = defaultdict(dict, state)
        for group, saved in zip(self.param_groups, settings, strict=True):
            group.update(saved, params=group["params"])

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {index}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])


def state_dtype(param: Tensor) -> lg.dtype:
    """Running averages of a half-precision parameter are float32, since squared gradients vanish in float16."""
    return lg.float32 if param.dtype in (lg.float16, lg.bfloat16) else param.dtype


def _tensors_in(state: State) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _cohort_of(step: int | Tensor) -> int | Tensor | None:
    """What parameters that step together have in common: a count, or a vector of them. None for a lone tensor."""
    if not isinstance(step, Tensor):
        return step
    base = _internal.base_of(step)
    return base if base.ndim == 1 and base is not step else None


def _are_elements(steps: list[Tensor], counts: Tensor) -> bool:
    elements = [counts[place] for place in range(len(counts))]
    return list(map(_internal.storage_key, steps)) == list(map(_internal.storage_key, elements))


def is_unused(state: State, name: str) -> Tensor | None:
    """Whether `state[name]` is only the zeros that skipped steps have left, or None if it cannot be."""
    made_at = state.get(_MADE_AT, {}).get(name)
    return None if made_at is None else state["step"] == made_at


def _as_saved(state: State) -> State:
    """A copy that is as it would be if the skipped steps had never been tried."""
    if _MADE_AT not in state:
        return dict(state)
    step = int(state["step"])
    unused = [name for name, made_at in state[_MADE_AT].items() if int(made_at) == step]
    saved = {name: value for name, value in state.items() if name not in ("step", _MADE_AT, *unused)}
    return {"step": step} | saved if step else saved


def _restore(name: str, value: Any, param: Tensor) -> Any:
    if name == "step":
        return int(value)
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if value.ndim == param.ndim and any(a not in (1, b) for a, b in zip(value.shape, param.shape, strict=True)):
        raise ValueError(f"the saved {name} has shape {tuple(value.shape)}, but its parameter {tuple(param.shape)}")
    return value.detach().to(param.device, state_dtype(param) if value.is_floating_point() else value.dtype).clone()
