"""A transform that pickles, as those made of closures do not. A stored sample names this module."""

import jax


def init(params):
    return jax.tree.map(lambda x: 0 * x, params)


def update(gradients, totals, params=None, **_):
    totals = jax.tree.map(lambda g, total: total + g, gradients, totals)
    return jax.tree.map(lambda total: -total, totals), totals
