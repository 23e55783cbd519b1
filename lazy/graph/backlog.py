"""What unread results keep alive, and how to compute them in pieces that repeat.

    x0 -> forward -> loss0    x1 -> forward -> loss1    x2 -> forward -> loss2
                       |                         |                         |
    0 --------------> add ---------------------> add --------------------> add = total
                            ^ cut                      ^ cut

A *result* is a pending node that a tensor holds, as `total` is. Its *backlog* is what only pending work refers to: here
everything else, with the batches. Computing the result frees that. To do it in one plan would make a new and long plan
each time, so the backlog is cut where the fewest bytes are in use. In a loop that is between two turns.

`tensor/evaluation.py` decides when to do so. Callers hold the lock.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from lazygrad.graph.node import Node
from lazygrad.graph.program import linearize
from lazygrad.ops.primitives import MOVEMENT, Op

NODE_BYTES = 1024  # of the host's memory, for a node and for its step in a plan
PIECE_BYTES = 128 << 10  # the least that a piece frees
SMALL_BYTES = 1024  # a few totals
PIECE_NODES = 8192  # how much further to look for a good cut
LOOSE_END = 8  # nodes after the last cut, such as a mean's division, that are not worth a plan of their own


@dataclass(eq=False)
class Backlog:
    """Results that share work. They are computed together, or a plan would store the shared values for the rest."""

    results: list[Node]
    nodes: list[Node]  # the results, and what only they keep alive

    @property
    def result_bytes(self) -> int:
        return sum([node.nbytes for node in self.results])

    def kept_bytes(self, before: int) -> int:
        """The memory of its nodes whose serial numbers are below `before`."""
        return sum([_footprint(node) for node in self.nodes if node.serial < before])


def _footprint(node: Node) -> int:
    return NODE_BYTES + node.nbytes if node.op is Op.BUFFER else NODE_BYTES


def held_nodes(results: Sequence[Node]) -> set[Node]:
    """`results`, and those of the nodes behind them that something besides their work refers to."""
    program, nodes = linearize(results)
    return {nodes[step] for step in program.held}


def backlogs(results: Iterable[Node], held: set[Node]) -> list[Backlog]:
    found: dict[Backlog, None] = {}
    owners: dict[Node, Backlog] = {}
    for result in results:
        own, met = Backlog([result], [result]), set[Backlog]()
        owners[result] = own
        for node in own.nodes:
            for src in node.srcs:
                if src in held:
                    continue
                if src in owners:
                    met.add(owners[src])
                else:
                    owners[src] = own
                    own.nodes.append(src)
        found[own] = None
        largest = max([own, *met], key=lambda backlog: len(backlog.nodes))
        for other in {own, *met} - {largest}:
            largest.results += other.results
            largest.nodes += other.nodes
            owners.update(dict.fromkeys(other.nodes, largest))
            del found[other]
    return list(found)


def pieces(chosen: Sequence[Backlog], before: int) -> list[list[Node]]:
    """The roots of plans that, one after another, compute these backlogs up to the serial number `before` at most."""
    results = {result for backlog in chosen for result in backlog.results}
    nodes = sorted([node for backlog in chosen for node in backlog.nodes], key=attrgetter("serial"))
    first_read: dict[Node, int] = {}
    last_read: dict[Node, int] = {}
    for position, node in enumerate(nodes):
        for src in node.srcs:
            first_read.setdefault(src, position)
            last_read[src] = position

    # For a cut after each position: the bytes that it would have to store, and those that are free by then.
    changes, frees = np.zeros(len(nodes)), np.zeros(len(nodes))
    for position, node in enumerate(nodes):
        end = last_read.get(node, position)
        frees[end] += _footprint(node)
        if node.srcs:
            changes[position] += node.nbytes
            if node not in results:
                changes[end] -= node.nbytes
    stored, freed = np.cumsum(changes), np.cumsum(frees)

    # Between two turns of a loop, little is in use but its results. A pass that ends in a loss has no such place.
    most_stored = 2 * sum([backlog.result_bytes for backlog in chosen]) + SMALL_BYTES
    found, start = [], 0
    while (earliest := int(np.searchsorted(freed, PIECE_BYTES + (freed[start - 1] if start else 0)))) < len(nodes):
        cut = earliest + int(stored[earliest : earliest + PIECE_NODES].argmin())
        if len(nodes) - cut <= LOOSE_END and stored[-1] <= stored[cut] and nodes[-1].serial < before:
            cut = len(nodes) - 1
        if nodes[cut].serial >= before or stored[cut] > most_stored:
            break
        piece = [node for node in nodes[start : cut + 1] if node.srcs]
        # The plan decides for itself which other values to store. A view or a product's terms never should be.
        ends = {node for node in piece if first_read.get(node, 0) > cut and node.op not in (*MOVEMENT, Op.MUL)}
        found.append([node for node in piece if node in results or node in ends])
        start = cut + 1
    return found
