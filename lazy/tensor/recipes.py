"""Building the same few nodes again, without the Python that first built them.

    (x - mean) * factor         inputs 0, 1 and 2
                                3 = SUB(0, 1)
                                4 = MUL(3, 2)

An op on tensors checks and promotes its operands, and makes a tensor for its result. That costs five times as much as
its node. A norm or an optimizer's rule repeats a dozen such ops on the same shapes, for each layer and at each step. So
it runs once on stand-ins, and its nodes are kept as a *recipe*, which is plain data.

The function must depend only on its key, and on the values of the tensors that it is given. It draws no random
numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from lazygrad.graph.lock import locked
from lazygrad.graph.node import Node, next_serial
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import ELEMENTWISE, Op
from lazygrad.ops.shapes import Shape
from lazygrad.tensor.core import Tensor, tracked, wrap
from lazygrad.tensor.evaluation import note_write
from lazygrad.tensor.tape import mode
from lazygrad.tensor.views import put_through, zeros

MOST_RECIPES = 2048

# `build` makes these from their operands' shapes alone. It merges a view with the one before, and taints a check.
_REPEATABLE = (ELEMENTWISE - {Op.RANDOM, Op.CHECK, Op.COMMIT, Op.STORE}) | {Op.CONST, Op.SCALAR, Op.REDUCE}

Tensors = Sequence[Tensor | None]
Operands = Callable[[list[Node]], tuple[Node, ...]]  # picks a step's from the nodes so far


class _Recipe(NamedTuple):
    """Nodes are numbered in the order in which they are made, after the inputs."""

    steps: list[tuple[Operands, Op, Any, Shape, DType, Any]]  # the last is the number of a SCALAR
    results: list[int | None]

    def follow(self, inputs: list[Node]) -> list[Node | None]:
        nodes = list(inputs)
        for operands, op, arg, shape, dtype, number in self.steps:
            nodes.append(Node(op, operands(nodes), arg, shape, dtype, number))
        return [None if result is None else nodes[result] for result in self.results]


_recipes: dict[Hashable, _Recipe | None] = {}


def _operands(numbers: list[int]) -> Operands:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return (lambda nodes: (nodes[numbers[0]],)) if numbers else (lambda nodes: ())


def _made_from(inputs: list[Node], results: list[Node]) -> list[Node]:
    """The nodes between the two, in order."""
    found, waiting = set(inputs), list(results)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.srcs
    return sorted(found.difference(inputs), key=lambda node: node.serial)


@locked  # so that no survey computes the nodes meanwhile
def _trace(function: Callable[..., Tensors], tensors: Tensors) -> _Recipe | None:
    """None if the function does what no recipe can repeat."""
    stand_ins = [None if x is None else wrap(zeros(x._shape, x._dtype), x.device) for x in tensors]
    inputs, start = [x._node() for x in stand_ins if x is not None], next_serial()
    results = [None if x is None else x._node() for x in function(*stand_ins)]
    nodes = _made_from(inputs, [node for node in results if node is not None])
    if any(node.op not in _REPEATABLE or node.serial < start for node in nodes):
        return None
    numbers = {node: number for number, node in enumerate(inputs + nodes)}
    steps = [
        (_operands([numbers[src] for src in node.srcs]), node.op, node.arg, node.shape, node.dtype, node.payload)
        for node in nodes
    ]
    return _Recipe(steps, [None if node is None else numbers[node] for node in results])


def _recipe(key: Hashable, function: Callable[..., Tensors], tensors: Tensors, present: list[Tensor]) -> _Recipe | None:
    device = present[0]._cell.device
    if (mode.enabled and tracked(*present)) or [x for x in present if x._cell.device is not device]:
        return None
    autocast = (mode.autocast, device.type) if mode.autocast else None
    key = key, autocast, *[None if x is None else (x._shape, x._dtype) for x in tensors]
    try:
        return _recipes[key]
    except TypeError:  # a setting with no hash, such as an array
        return None
    except KeyError:
        pass
    if len(_recipes) >= MOST_RECIPES:
        _recipes.clear()
    recipe = _recipes[key] = _trace(function, tensors)
    return recipe


def by_recipe(function: Callable[..., Tensors], tensors: Tensors, *settings: Hashable) -> Any:
    """`function(*tensors, *settings)`, which writes nothing and gives a sequence of new tensors, or None for some."""
    present = [x for x in tensors if x is not None]
    recipe = _recipe((function, settings), lambda *stand_ins: function(*stand_ins, *settings), tensors, present)
    if recipe is None:
        return function(*tensors, *settings)
    device = present[0]._cell.device
    return [None if node is None else wrap(node, device) for node in recipe.follow([x._node() for x in present])]


def one_by_recipe(function: Callable[..., Tensor], tensors: Tensors, *settings: Hashable) -> Tensor:
    """The same, for a function that gives one tensor."""
    result: Tensor = by_recipe(_listed(function), tensors, *settings)[0]
    return result


@cache  # since the function is part of the key
def _listed(function: Callable[..., Tensor]) -> Callable[..., Tensors]:
    return lambda *arguments: [function(*arguments)]


def update_by_recipe(key: Hashable, update: Callable[..., None], tensors: list[Tensor]) -> None:
    """`update(*tensors)`, which writes some of them. They do not overlap. It is called with the lock, and no_grad."""

    def updated(*stand_ins: Tensor) -> Tensors:
        update(*stand_ins)
        return stand_ins

    recipe = _recipe(key, updated, tensors, tensors)
    if recipe is None:
        update(*tensors)
        return
    inputs = [x._node() for x in tensors]
    values = zip(tensors, inputs, recipe.follow(inputs), strict=True)
    writes = [(tensor, new) for tensor, old, new in values if new is not None and new is not old]
    # In the order of `update`, since a write may add nodes, and their order is part of the next plan's key.
    for tensor, new in sorted(writes, key=lambda write: write[1].serial):
        cell = tensor._cell
        cell.write(put_through(tensor._views, cell.read(), new) if tensor._views else new)
        note_write(cell)
