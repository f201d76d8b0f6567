"""Holds a lookup's gradient as its factors, so that the product is never written out.

Behind a dot product, a slot's gradient is a number times a row that exists already. Behind a sum
or a mean, several slots share one row. A `Term` holds either, and gives the same bits.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ..._arrays import PyTree
from ..primitives._merge import Term, layout_of, sum_rows_p, terms_of
from ._graph import Edge, Node, flatten
from ._slotwise import has_elements


def with_factors(nodes: list[Node], results: PyTree) -> tuple[list[Node], PyTree]:
    """Factors the terms of each sum, and those among the results."""
    makers, kept = {x: node for node in nodes for x in node.outputs}, list[Node]()

    def factored(term: PyTree) -> PyTree:
        is_whole = isinstance(term, Term) and layout_of([term]) == ((1, False),)
        return (is_whole and _factored(term.rows, makers, kept)) or term

    for eqn, inputs, outputs in nodes:
        if eqn.primitive is sum_rows_p:
            terms = list(map(factored, terms_of(inputs[1:], eqn.params["layout"])))
            inputs, params = jax.tree.leaves([inputs[0], terms]), {"layout": layout_of(terms)}
            eqn = eqn.replace(invars=[Var(x.aval) for x in inputs], params=eqn.params | params)
        kept.append(Node(eqn, inputs, outputs))
    return kept, jax.tree.map(factored, results, is_leaf=lambda x: isinstance(x, Term))


def _factored(edge: Edge, makers: dict[Edge, Node], nodes: list[Node]) -> Term | None:
    """Adds the nodes that shape the factors."""
    row, sign, mesh = edge.aval.shape[1:], 1.0, edge.aval.sharding.mesh
    if not (edge.aval.dtype == jnp.float32 and has_elements(edge.aval) and mesh.empty):
        return None
    while (node := makers.get(edge)) and node.eqn.primitive in (lax.neg_p, lax.reshape_p):
        if node.eqn.params.get("dimensions"):
            return None
        edge, sign = node.inputs[0], -sign if node.eqn.primitive is lax.neg_p else sign
    factors = node.inputs if node and node.eqn.primitive is lax.mul_p else [edge]
    pairs = sorted((_stored(x, makers) for x in factors), key=lambda x: _width(x[1], row))
    (rows, own), slots = pairs.pop(), edge.aval.shape[: edge.aval.ndim - len(row)]
    shared = next((i for i in range(len(slots)) if math.prod(own[i : len(slots)]) == 1), len(slots))
    fits = own[len(slots) :] == row and all(_width(shape, row) == 1 for _, shape in pairs)
    gains = math.prod(row) > 1 and (pairs or sign < 0 or shared < len(slots))
    if not (fits and gains and all(x.aval.dtype == jnp.float32 for x in factors)):
        return None

    def as_term(rows: jax.Array, weights: jax.Array | float = 1.0) -> list[jax.Array]:
        rows = jnp.broadcast_to(rows.reshape(*own[:shared], *row), slots[:shared] + row)
        weights = jnp.reshape(weights, pairs[0][1][: len(slots)] if pairs else ())
        return [rows.reshape(-1, *row), jnp.full(slots, sign * weights, rows.dtype).ravel()]

    inputs = [rows, *(x for x, _ in pairs)]
    added, parts = flatten(jax.make_jaxpr(as_term)(*(x.aval for x in inputs)), inputs)
    nodes += added
    return terms_of(parts, ((math.prod(slots[shared:]), True),))[0]


def _stored(edge: Edge, makers: dict[Edge, Node]) -> tuple[Edge, tuple[int, ...]]:
    """The value before it was broadcast, and its shape with a 1 for each axis that was added."""
    axes = node.eqn.params.get("broadcast_dimensions") if (node := makers.get(edge)) else None
    if node is None or axes is None or list(axes) != sorted(axes):
        return edge, edge.aval.shape
    source, shape = _stored(node.inputs[0], makers)
    sizes = dict(zip(axes, shape, strict=True))
    return source, tuple(sizes.get(axis, 1) for axis in range(edge.aval.ndim))


def _width(shape: tuple[int, ...], row: tuple[int, ...]) -> int:
    return math.prod(shape[len(shape) - len(row) :])
