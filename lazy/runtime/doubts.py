"""Which values may have been made from a bad index.

A device finds a bad index as it runs, and the host learns of it at the next read. Until then, all that depends on an
index which the host could not check is in doubt. A node's `doubt` is 0 if there is none, `UNCHECKED` while one of its
checks has yet to run, and then the number of the run that made that check.

A write of a doubtful value is a COMMIT, so the tensor keeps its old value. Other results raise whenever they are used.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from lazygrad.graph.node import UNCHECKED, Node
from lazygrad.ops.primitives import Op


def _is_commit(node: Node) -> bool:
    while node.op in (Op.RESHAPE, Op.STORE):
        node = node.srcs[0]
    return node.op is Op.COMMIT


class Doubts:
    """What is known of one device's checks."""

    def __init__(self) -> None:
        self.runs = 0  # of plans that check an index
        self.settled = 0  # the last of them whose outcome the host has seen
        self.failures: dict[int, str] = {}

    def is_doubtful(self, node: Node) -> bool:
        return node.doubt > self.settled or node.doubt in self.failures

    def is_safe(self, node: Node) -> bool:
        """Whether `node` will have a right value, whatever the checks find."""
        return _is_commit(node) or not self.is_doubtful(node)

    def next_run(self) -> int:
        self.runs += 1
        return self.runs

    def resolve(self, nodes: Sequence[Node], results: Sequence[Node]) -> list[int]:
        """The doubt of each result of a plan that has just been started. `nodes` are its steps, in order."""
        found: dict[Node, int] = {}
        if any([node.doubt == UNCHECKED for node in results]):
            unchecked = [node for node in nodes if node.doubt == UNCHECKED]
            run = self.next_run() if any(node.op is Op.CHECK for node in unchecked) else 0
            for node in unchecked:
                found[node] = run if node.op is Op.CHECK else max([found.get(src, src.doubt) for src in node.srcs])
        return [0 if not node.doubt or _is_commit(node) else found.get(node, node.doubt) for node in results]

    def note_clean_read(self, run: int) -> None:
        self.settled = max(self.settled, run)

    def note_failure(self, error: IndexError) -> None:
        # The device does not say which run failed, and blaming a good one would lose its results.
        if self.runs == self.settled + 1:
            self.failures[self.runs] = str(error)
        self.settled = self.runs

    def refuse_failed(self, nodes: Iterable[Node]) -> None:
        """Raise if any of `nodes` is the result of a run that failed. Pending writes of it are dropped first."""
        nodes = list(nodes)
        failed = [node for node in nodes if node.doubt in self.failures and node.op is Op.BUFFER]
        if failed:
            drop_commits(nodes, set(failed))
            raise IndexError(f"this uses a tensor whose computation failed: {self.failures[failed[0].doubt]}")


def drop_commits(nodes: Sequence[Node], causes: Container[Node]) -> None:
    """Turn each COMMIT whose new value depends on `causes` into its old value. `nodes` are in order."""
    tainted = set()
    for node in nodes:
        if node in causes or any(src in tainted for src in node.srcs):
            tainted.add(node)
            if node.op is Op.COMMIT:
                node.op, node.srcs = Op.STORE, node.srcs[1:]
                node.doubt = node.srcs[0].doubt
