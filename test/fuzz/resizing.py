"""Programs that run again at other sizes, so that they get plans with extents.

Each round is written anew, from the same random numbers but with some sizes changed. So it is valid whatever the sizes,
and most of its graphs have the form that they had in the round before.
"""

import random

from fuzz.program import Program, StatementError, UnsuitableError
from lazygrad.codegen.index import power_of_two
from lazygrad.schedule.template import LIGHT_BOUND, SHRINKAGE

ROUNDS = 6  # the first gets static plans, and the second general ones
MOST_TRIES = 300  # statements that a round may draw, since few can be made of empty tensors


def _has_tight_bounds(seed):
    return seed // 11 % 2 == 1


def preamble(seed):
    """Half the programs count as heavy work, whose bounds are near enough for small tensors to reach."""
    tight = ["import lazygrad.schedule.template as template; template.LIGHT_WORK = 0"] * _has_tight_bounds(seed)
    return ["lib.get_default_device()._backend.forget_plans()", *tight]


class Round(Program):
    def __init__(self, seed, flavour, number):
        self.origin, self.number, self.tries = seed, number, 0
        self.has_empty = False
        super().__init__(seed, flavour)

    def _randbelow(self, count):
        """One random number for a choice among any count, so that later choices stay the same."""
        return int(self.random() * count)

    def begin_statement(self):
        super().begin_statement()
        self.tries += 1
        self.seed(f"{self.origin} {self.tries}")
        if self.tries == MOST_TRIES:
            self.statements += ["pass"] * self.flavour.longest
            raise UnsuitableError

    def resized(self, size):
        own = random.Random(f"{self.origin} {size}")
        if self.number == 0 or size == 1 or own.random() < 0.4:
            return size
        second = own.choice([size + 1, size + 16, max(size * 3 // 4, 2), size + own.randrange(2, 9)])
        if self.number == 1:
            return second
        low, high = (
            (second // SHRINKAGE, 2 * power_of_two(second)) if _has_tight_bounds(self.origin) else (2, LIGHT_BOUND)
        )
        near = [max(second - 1, 2), second + 1, second + 3, second + 32, max(second // 2, 2), power_of_two(second)]
        choices = near * 2 + [max(low, 2), max(low - 1, 3), high, high + 1] if size < 5000 else near
        # A size of 0 or 1 gives a graph another form, so they are left for the last round.
        edges = [0, 1, 1] * 3 if self.number == ROUNDS - 1 else []
        result = random.Random(f"{self.origin} {size} {self.number}").choice(choices + edges)
        self.has_empty |= result == 0
        return result

    def emit(self, statement):
        try:
            super().emit(statement)
        except StatementError:
            if self.has_empty:  # the kinds of statement do not all know what an empty tensor allows
                self.statements.pop()
            raise


def rounds(seed, flavour):
    return [Round(seed, flavour, number) for number in range(ROUNDS)]
