"""Fits a node into the epilogue of a matvec kernel, by finding the columns of the product that it is made from.

    for p = x @ w, with 12 columns           its span, in leads
    p + bias                                 all 12
    p[:, 8:], written into a cache           the last 4
    silu(p[:, :6]) * p[:, 6:]                all 6: each lead now has a partner, 6 columns on

The node's first element suggests a span. It fits if every element then reads the product, and only
where its own thread has it.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from lazygrad.codegen.columns import Columns, Span
from lazygrad.codegen.contraction import is_contraction
from lazygrad.codegen.index import ZERO, Expr
from lazygrad.codegen.spec import Member
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import varies
from lazygrad.schedule.probe import InMemory, Probe
from lazygrad.schedule.reads import probe_element


def _product_reads(member: Member, probe: Probe, positions: list[Expr], products: list[Node]) -> set[Expr]:
    for position in positions:
        probe_element(probe, member, position)
    return {at for node, at in probe.reads if node in products}


def _first_columns(member: Member, products: list[Node], loaded: InMemory) -> list[int]:
    """The columns that its first element reads. One that depends on data is left for `_fits` to refuse."""
    return sorted(at.const for at in _product_reads(member, Probe(loaded), [ZERO], products) if at.is_number)


def _candidates(member: Member, first_column: int, columns: Columns) -> Iterator[Span]:
    if varies(prod(member.shape)):
        return
    batches, rows, _, _ = columns.product.sizes
    width, rest = divmod(prod(member.shape), batches * rows)
    first = columns.lead_at(first_column)
    if rest:
        return
    if columns.distance and width % (2 * columns.distance) == 0 and first % columns.distance == 0:
        yield Span(first, width // 2, 2)
    yield Span(first, width, 1)


def _fits(member: Member, span: Span, columns: Columns, products: list[Node], loaded: InMemory) -> bool:
    if span.first + span.leads > columns.whole.leads:
        return False
    probe, (batches, rows, _, _) = Probe(loaded), columns.product.sizes
    place = probe.symbol("batch", batches), probe.symbol("row", rows), probe.symbol("lead", span.leads)
    reads = _product_reads(member, probe, columns.elements(span, *place), products)
    return bool(reads) and reads.issubset(columns.results(span, *place))


def _placed(member: Member, columns: Columns, products: list[Node], loaded: InMemory) -> Member | None:
    if member.node in products:
        return member._replace(span=columns.whole)
    first_column, *_ = _first_columns(member, products, loaded) or [0]
    for span in _candidates(member, first_column, columns):
        if _fits(member, span, columns, products, loaded):
            return member._replace(span=span)
    return None


def place_members(members: list[Member], distance: int, loaded: InMemory) -> tuple[list[Member], int] | None:
    """The members with their spans, and the distance between partners. None if they do not all fit.

    Those that have a span got it with `distance`. `loaded` holds the products, and what the kernel loads.
    """
    products = [member.node for member in members if is_contraction(member.node)]
    product, newest = products[0].arg, members[-1]
    read = [] if newest.node in products else _first_columns(newest, products, loaded)
    if len(read) == 2 and not distance:
        distance = read[1] - read[0]
        if product.size(product.n) % (2 * distance):
            return None
        members = [member._replace(span=None) for member in members]
    columns = Columns(product, distance)
    placed = [member if member.span else _placed(member, columns, products, loaded) for member in members]
    return None if None in placed else (list(filter(None, placed)), distance)
