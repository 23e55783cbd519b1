"""Laying a program out as a flat list of calls over numbered slots.

Each step has the slot of its own number. A view shares the *block* of memory of the step it views, and a block
may be written over only at its last use. An input's block is written only by slice updates and scatters, which
can be undone.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazygrad.backends.numpy.action import Action, Array, Function, Memory, spread
from lazygrad.backends.numpy.keeping import choose_outputs
from lazygrad.backends.numpy.lowering import lower
from lazygrad.graph.program import Program
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape


class Call(NamedTuple):
    function: Function
    reads: tuple[int, ...]
    result: int
    frees: list[int]  # the slots that are not read again


def _copied(shape: Shape, array: Array) -> Array:
    return np.array(spread(array, shape), order="C")


def _row_major(array: Array) -> Array:
    return np.asarray(array, order="C")


def _writing_over(function: Function, position: int) -> Function:
    return lambda *arrays: function(*arrays, out=arrays[position])


class Plan:
    def __init__(self, program: Program) -> None:
        self._actions, self._reads, self._operands = lowered = lower(program)
        self.outputs, self._pinned = choose_outputs(program, lowered)
        self.inputs = [step for step, operand in enumerate(self._operands) if operand.op is Op.BUFFER]
        self.scalars = [step for step, operand in enumerate(self._operands) if operand.op is Op.SCALAR]
        self.launches = sum(action is not None and not action.is_view for action in self._actions)
        self.calls: list[Call] = []
        self.overwritten: set[int] = set()  # the BUFFER steps that a run uses up
        # The slots as a run begins.
        self.slots: list[Any] = [
            np.array(operand.arg, operand.dtype.storage) if operand.op is Op.CONST else None
            for operand in self._operands
        ]
        self.log_slot, self._none_slot = self._new_slot(), self._new_slot()

        self._find_blocks()
        self._in_input = set(self.inputs)  # the blocks that lie in an input's memory
        self._returned: set[int] = set()  # the blocks that an output has taken
        result_slots = {step: self._new_slot() for step in self.outputs}
        for step, action in enumerate(self._actions):
            if action is not None:
                self._compute(step, action)
            if step in result_slots:
                self._return(step, result_slots[step])
        self.results = list(result_slots.values())
        self._free_slots()

    def _new_slot(self) -> int:
        self.slots.append(None)
        return len(self.slots) - 1

    def _call(self, function: Function, reads: Sequence[int], result: int) -> None:
        self.calls.append(Call(function, tuple(reads), result, []))

    def _find_blocks(self) -> None:
        self._block: list[int] = []
        self._is_whole: list[bool] = []  # whether the step's array holds each element of its block once
        self._last_use: dict[int, int] = {}
        for step, (action, reads) in enumerate(zip(self._actions, self._reads, strict=True)):
            if action is not None and action.is_view:
                self._block.append(self._block[reads[0]])
                self._is_whole.append(action.memory is Memory.WHOLE_VIEW and self._is_whole[reads[0]])
            else:
                self._block.append(step)
                self._is_whole.append(True)
            for read in reads:
                self._last_use[self._block[read]] = step

    def _owns(self, step: int) -> bool:
        """Whether the step's array is all of a block that this run made, and that no output has taken."""
        block = self._block[step]
        return self._is_whole[step] and self._actions[block] is not None and block not in self._returned

    def _is_last_use(self, read: int, step: int) -> bool:
        return self._last_use[self._block[read]] == step

    def _compute(self, step: int, action: Action) -> None:
        reads = self._reads[step]
        if action.memory is Memory.IN_PLACE:
            self._call(action.function, self._prepare_write(step), step)
            return
        function = action.function
        if action.memory is Memory.REUSING and action.extent:
            like = action.extent, self._operands[step].dtype.storage
            for position, read in enumerate(reads):
                fits = (self._operands[read].extent, self._operands[read].dtype.storage) == like
                if fits and self._is_spare(read, step):
                    function = _writing_over(function, position)
                    break
        self._call(function, reads, step)

    def _is_spare(self, read: int, step: int) -> bool:
        return self._owns(read) and self._is_last_use(read, step) and self._block[read] not in self._in_input

    def _prepare_write(self, step: int) -> tuple[int, ...]:
        """The slots for an action that writes into its first operand, which is copied if anything else needs it."""
        base, *others = self._reads[step]
        block, operand = self._block[base], self._operands[base]
        is_free_input = self._operands[block].op is Op.BUFFER and block not in self._pinned and self._is_whole[base]
        if not (
            operand.extent == operand.shape and self._is_last_use(base, step) and (is_free_input or self._owns(base))
        ):
            self._call(partial(_copied, operand.shape), [base], step)
            return (step, *others, self._none_slot)
        if is_free_input:
            self.overwritten.add(block)
        if block in self._in_input:
            self._in_input.add(step)
        return (base, *others, self.log_slot if block in self._in_input else self._none_slot)

    def _return(self, step: int, slot: int) -> None:
        """An output is row-major, and shares its memory with no input and no other output."""
        operand = self._operands[step]
        if operand.extent == operand.shape and self._owns(step):
            self._returned.add(self._block[step])
            self._call(_row_major, [step], slot)
        else:
            self._call(partial(_copied, operand.shape), [step], slot)

    def _free_slots(self) -> None:
        seen = {*self.results, *self.inputs, *self.scalars, self.log_slot, self._none_slot}
        for call in reversed(self.calls):
            for slot in (call.result, *call.reads):
                if slot not in seen:
                    seen.add(slot)
                    call.frees.append(slot)
