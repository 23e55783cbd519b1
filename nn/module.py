"""`Module`: a tree of layers that knows its parameters and buffers.

Parameters, buffers and submodules live in three dicts, in the order they were first assigned, and nowhere else.
The dicts have PyTorch's names, since scripts replace a layer by writing to `_modules`. They and the module's
`__dict__` report their changes, which spares `jit` a look at every layer before each replay.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn._conversion import convert, device_and_dtype
from lazygrad.nn._handles import HookHandle
from lazygrad.nn.parameter import Buffer, Parameter, clear_gradients

_REGISTRIES = ("_parameters", "_modules", "_buffers")
_ABSENT = object()
_ONLY_IN_PYTORCH = (
    "register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook",
    "register_load_state_dict_post_hook", "register_load_state_dict_pre_hook", "register_state_dict_post_hook",
    "register_state_dict_pre_hook", "set_submodule", "share_memory", "to_empty",
)  # fmt: skip


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` did not find, and what it did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base class of layers and models. Assign parameters and submodules in `__init__`, and define `forward`."""

    _parameters: dict[str, Tensor | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    _transient_buffers: frozenset[str]
    _training: bool
    _forward_hooks: tuple[HookHandle, ...] = ()
    _uncast_buffers: tuple[str, ...] = ()  # `to` moves these, and leaves their dtype
    _derived: Mapping[str, Callable[[Any], Tensor]] = MappingProxyType({})  # weights that are computed at each read
    _followed_by_jit = ("forward", "_training", "_forward_hooks", "_derived", *_REGISTRIES)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here and not in `__init__`, which a copy or an unpickled module skips.
        self = super().__new__(cls)
        object.__setattr__(self, "__dict__", _internal.ReportingDict())
        return self

    def __init__(self) -> None:
        registries = {registry: _internal.ReportingDict() for registry in _REGISTRIES}
        vars(self).update(registries, _transient_buffers=frozenset(), _training=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _internal.note_call(self)
        for handle in self._forward_hooks:
            if handle._before and (changed := handle._hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        thresholds = _internal.collect_rarely()
        try:
            result = self.forward(*args, **kwargs)
        finally:
            if thresholds:
                gc.set_threshold(*thresholds)
        for handle in self._forward_hooks:
            if not handle._before and (changed := handle._hook(self, args, result)) is not None:
                result = changed
        return result

    def register_forward_pre_hook(self, hook: Callable[[Any, Any], Any]) -> HookHandle:
        """Call `hook(module, args)` before each call. What it returns, unless None, replaces the arguments."""
        return HookHandle(self, hook, before=True)

    def register_forward_hook(self, hook: Callable[[Any, Any, Any], Any]) -> HookHandle:
        """Call `hook(module, args, result)` after each call. What it returns, unless None, replaces the result."""
        return HookHandle(self, hook, before=False)

    # Registering

    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        for registry in _REGISTRIES:
            if name in attributes.get(registry, ()):
                member = attributes[registry][name]
                return member._as_attribute() if registry == "_modules" and member is not None else member
        if name in self._derived:
            return self._derived[name](self)
        if name in _ONLY_IN_PYTORCH:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{_internal.advice(name)}")
        return super().__getattribute__(name)  # raises, with the real cause if a property failed

    def _as_attribute(self) -> Any:
        """What reading this module from its parent gives. One that stands for a weight gives a tensor."""
        return self

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for each in _REGISTRIES for name in vars(self).get(each, ()))]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            self._register("_parameters", name, value)
        elif name in vars(self).get("_parameters", ()):
            self._register("_parameters", name, _expect(value, Parameter, "parameter", name))
        elif isinstance(value, Module) or name in vars(self).get("_modules", ()):
            self._register("_modules", name, _expect(value, Module, "submodule", name))
        elif isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        elif name in self._derived:
            raise self._derived_error(name)
        elif name in vars(self).get("_buffers", ()):
            self._register("_buffers", name, _expect(value, Tensor, "buffer", name))
        else:
            attributes = vars(self)
            old = attributes.get(name, _ABSENT)
            super().__setattr__(name, value)  # which goes round the dict's own methods
            if attributes.get(name, _ABSENT) is not old:
                _internal.note_change(attributes)

    def __delattr__(self, name: str) -> None:
        for registry in _REGISTRIES:
            if name in vars(self)[registry]:
                del vars(self)[registry][name]
                return
        super().__delattr__(name)
        _internal.note_change(vars(self))

    def _watch(self) -> Callable[[], bool]:
        """A function that says whether the module's tensors, members, settings and hooks are still as they are now."""
        return _internal.watch(self)

    def _register(self, registry: str, name: str, value: Tensor | Module | None) -> None:
        members = vars(self)
        if registry not in members:
            raise AttributeError(f"cannot assign {name!r} before {type(self).__name__} has called Module.__init__()")
        if hasattr(type(self), name):  # it would hide the member
            raise KeyError(f"attribute {name!r} already exists in the class {type(self).__name__}")
        if name in self._derived:
            raise self._derived_error(name)
        for place in (members, *(members[other] for other in _REGISTRIES if other != registry)):
            place.pop(name, None)
        members[registry][name] = value

    def _derive(self, name: str, function: Callable[[Any], Tensor]) -> None:
        """Drop a parameter. Reading it gives `function(self)` from now on."""
        delattr(self, name)
        self._derived = {**self._derived, name: function}

    def _underive(self, name: str, parameter: Tensor) -> None:
        self._derived = {other: function for other, function in self._derived.items() if other != name}
        self._register("_parameters", name, parameter)

    def _derived_error(self, name: str) -> AttributeError:
        advice = "remove its weight_norm or parametrization first"
        return AttributeError(f"cannot assign {name!r} of {type(self).__name__}, since it is computed: {advice}")

    def _check_name(self, registry: str, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name cannot be empty or hold a dot, as {name!r} does")
        if hasattr(self, name) and name not in vars(self).get(registry, ()):
            raise KeyError(f"attribute {name!r} already exists")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under `name`. None reserves the name."""
        self._check_name("_parameters", name)
        self._register("_parameters", name, _expect(param, Parameter, "parameter", name))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. Only persistent ones are in `state_dict`."""
        self._check_name("_buffers", name)
        self._register("_buffers", name, _expect(tensor, Tensor, "buffer", name))
        if persistent:
            self._transient_buffers -= {name}
        else:
            self._transient_buffers |= {name}

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule under `name`."""
        self._check_name("_modules", name)
        self._register("_modules", name, _expect(module, Module, "submodule", name))

    # Walking the tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules with their names, each once."""
        seen = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        """The direct submodules, each once."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """This module and all below it, parents first, with their dotted names."""
        seen = set()
        stack: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while stack:
            path, module, above = stack.pop()
            if remove_duplicate and id(module) in seen:
                continue
            if id(module) in above:
                raise RecursionError(f"a module holds itself, as {path!r}: keep that reference in a list or a weakref")
            seen.add(id(module))
            yield path, module
            for name, child in reversed(module._modules.items()):
                if child is not None:
                    stack.append((_join(path, name), child, () if remove_duplicate else (*above, id(module))))

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def _named_tensors(self, registry: str, prefix: str, recurse: bool, once: bool) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for path, module in self.named_modules(prefix=prefix, remove_duplicate=once) if recurse else [(prefix, self)]:
            for name, tensor in vars(module)[registry].items():
                if tensor is not None and not (once and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield _join(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The parameters with their dotted names. A tied parameter comes once, under its first name."""
        return self._named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names."""
        return self._named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The submodule with a dotted name."""
        module = self
        for name in target.split(".") if target else ():
            child = module._modules.get(name)
            if child is None:
                raise AttributeError(f"{type(module).__name__} has no submodule {name!r}")
            module = child
        return module

    def _get_member(self, target: str, registry: str) -> Any:
        path, _, name = target.rpartition(".")
        members = vars(self.get_submodule(path))[registry]
        if name not in members:
            raise AttributeError(f"{target!r} is not among the {registry[1:]} of {type(self).__name__}")
        return members[name]

    def get_parameter(self, target: str) -> Any:
        """The parameter with a dotted name."""
        return self._get_member(target, "_parameters")

    def get_buffer(self, target: str) -> Any:
        """The buffer with a dotted name."""
        return self._get_member(target, "_buffers")

    def compile(self, **options: Any) -> None:
        """A speed hint, which is ignored: every graph is fused."""

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes

    @property
    def training(self) -> bool:
        """Whether layers such as dropout act as in training."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["_training"] = mode

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all below it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    # State

    def _state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for path, module in self.named_modules(remove_duplicate=False):
            if hasattr(type(module), "get_extra_state") or (path and type(module).state_dict is not Module.state_dict):
                advice = "lazygrad calls neither get_extra_state nor a submodule's state_dict"
                warnings.warn(f"only {type(module).__name__}'s tensors are in the state dict: {advice}", stacklevel=4)
            kept = {name: b for name, b in module._buffers.items() if name not in module._transient_buffers}
            for name, tensor in (module._parameters | kept).items():
                if tensor is not None:
                    yield prefix + _join(path, name), tensor

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers by dotted name. They share memory with the module's own."""
        return {name: tensor if keep_vars else tensor.detach() for name, tensor in self._state(prefix)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy values into the parameters and buffers, which keep their dtype and device.

        With `strict`, the names must be exactly those of `state_dict()`. If it raises, nothing has been copied.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict of tensors, not {type(state_dict).__name__}")
        own = dict(self._state())
        keys = IncompatibleKeys([n for n in own if n not in state_dict], [n for n in state_dict if n not in own])
        shared = [(name, tensor, state_dict[name]) for name, tensor in own.items() if name in state_dict]
        problems = []
        if strict and keys.missing_keys:
            problems.append(f"missing keys: {', '.join(keys.missing_keys)}")
        if strict and keys.unexpected_keys:
            problems.append(f"unexpected keys: {', '.join(map(str, keys.unexpected_keys))}")
        for name, tensor, value in shared:
            if not isinstance(value, Tensor):
                problems.append(f"{name} is a {_internal.kind_of(value)}, not a tensor")
            elif value.shape != tensor.shape:
                problems.append(f"size mismatch for {name}: given {tuple(value.shape)}, needs {tuple(tensor.shape)}")
        if problems:
            raise RuntimeError(f"cannot load the state dict into {type(self).__name__}:\n  " + "\n  ".join(problems))
        with lg.no_grad():
            # Convert all first: a move can fail, and a value may be one of the tensors about to be written.
            values = [value.to(tensor.device, tensor.dtype).clone() for _, tensor, value in shared]
            for (_, tensor, _), value in zip(shared, values, strict=True):
                tensor.copy_(value)
        return keys

    # Devices and dtypes

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device, or cast the floating-point tensors, in place. It takes the arguments of `Tensor.to`.

        Parameters stay the same objects, so tied weights stay tied and an optimizer still refers to them.
        """
        convert(self, *device_and_dtype(args, kwargs))
        return self

    def cpu(self) -> Self:
        """Move to the numpy backend."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """Move to a "cuda" device."""
        return self.to(lg.device("cuda", lg.cuda.current_device() if device is None else device))

    def half(self) -> Self:
        """Cast the floating-point tensors to float16."""
        return self.to(lg.float16)

    def bfloat16(self) -> Self:
        """Cast the floating-point tensors to bfloat16."""
        return self.to(lg.bfloat16)

    def double(self) -> Self:
        """Cast the floating-point tensors to float64."""
        return self.to(lg.float64)

    def float(self) -> Self:
        """Cast the floating-point tensors to float32."""
        return self.to(lg.float32)

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the brackets."""
        return ""

    def __repr__(self) -> str:
        settings = self.extra_repr()
        if not self._modules:
            return f"{type(self).__name__}({settings})"
        lines = settings.splitlines() + [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = "\n".join(lines).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _expect(value: Any, kind: type, role: str, name: str) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"cannot assign a {_internal.kind_of(value)} as {role} {name!r}: use a {kind.__name__} or None")
    return value
