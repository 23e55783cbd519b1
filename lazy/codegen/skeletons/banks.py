"""Tiles in shared memory whose lines end in 16 spare bytes, so that a column lies in all the memory's banks."""

from __future__ import annotations

from collections.abc import Iterator

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.index import Expr, ceil_div


def own_pieces(code: Builder, lines: int, pieces: int) -> Iterator[tuple[Expr, Expr]]:
    """The line and the number of each piece that this thread copies into such a tile. The last may lie past its end.

    Shared memory takes eight pieces at once, if they lie in different banks. With four to a line, neighbouring lines
    would share one. So the threads take lines 0 and 4, then 1 and 5, and so on.
    """
    for step in range(ceil_div(lines * pieces, code.threads)):
        slot = code.thread + step * code.threads
        line = slot // pieces
        if pieces == 4 and lines % 8 == 0:
            line = line // 8 * 8 + line % 2 * 4 + line // 2 % 4
        yield line, slot % pieces
