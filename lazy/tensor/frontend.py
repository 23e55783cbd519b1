"""Another library whose tensors hold ours, as PyTorch's do on `torch_device()`. This is how our tools take them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

Function = Callable[..., Any]

PATIENCE = 10  # calls in a row that `jit` does not replay, before it warns


class Jitted(Protocol):
    """A function with its recordings."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def replay_at_once(self, args: tuple[Any, ...], kwargs: dict[str, Any], times: int) -> tuple[Any] | None:
        """The last result of so many calls as one plan, or None if they must be made one by one."""


class Frontend(Protocol):
    module: type  # of its layers
    stateful: tuple[type, ...]  # objects that keep their state where `jit` cannot look

    def unwrapped(self, value: Any) -> Any:
        """Our tensor or device for one of its own, and any other value as it is."""

    def jitted(self, function: Function, jit: Callable[[Function], Jitted]) -> Jitted:
        """What `jit` makes of a function that may use either library. The `jit` given here knows only our tensors."""

    def exportable(self, function: Function) -> Function:
        """A function of its tensors as one of ours."""

    def guards(self, found: Sequence[tuple[str, Any]]) -> Iterable[tuple[str, Callable[[], object]]]:
        """For the `stateful` objects that a function can reach, each with its path: what must stay the same."""

    def hooks(self, value: Any) -> Iterable[Function]:
        """The functions that a `stateful` object may call."""


current: Frontend | None = None


def unwrapped(value: Any) -> Any:
    return value if current is None else current.unwrapped(value)
