import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, import_nnx, is_sparse, normal, struct, temporaries

TABLE = normal(0, 11, 4)
IDS = jnp.array([[1, 7, 7], [4, 10, 1]])


def flax_embed(table, ids, dtype=None):
    return nn.Embed(*table.shape, dtype=dtype).apply({"params": {"embedding": table}}, ids)


def nnx_embed(table, ids):
    nnx = import_nnx()
    graph, state = nnx.split(nnx.eval_shape(lambda: nnx.Embed(*table.shape, rngs=nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map(lambda _: table, state))(ids)


def keras_embed(table, ids):
    layer = pytest.importorskip("keras").layers.Embedding(*table.shape)
    with jax.ensure_compile_time_eval():
        layer.build()
    return layer.stateless_call([table], [], ids)[0]


@jax.custom_vjp
def doubled_gradient(table, ids):
    return table[ids]


doubled_gradient.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(2 * g), None),
)


def recurrent(table, ids):
    return lax.scan(lambda h, i: (jnp.tanh(h + table[i]), h), jnp.zeros((3, 4)), ids)[0]


def nested_loops(table, ids):
    def inner(h, row):
        return lax.scan(lambda h, i: (jnp.tanh(h) * table[i], None), h, row, reverse=True)

    return lax.scan(inner, table[ids[0, 0]], ids)[0]


def branch_in_loop(table, ids):
    def body(h, i):
        return lax.cond(i[0] > 2, lambda: h * table[i].sum(0), lambda: h + 1), None

    return lax.scan(jax.checkpoint(body), jnp.ones(4), ids)[0]


LOOKUPS = {
    "indexing": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "one traced id": lambda t, i: t[i[0, 0]],
    "one id in a vector": lambda t, i: t[i[0, :1]],
    "twice": lambda t, i: t[i[0]] * t[i[1]],
    "vmap": lambda t, i: jax.vmap(lambda i: t[i], 1, 2)(i),
    "embedding_lookup": tfl.embedding_lookup,
    "no ids": lambda t, i: tfl.embedding_bag(t, i[:, :0]),
    "embedding_bag": tfl.embedding_bag,
    "flax": flax_embed,
    "nnx": nnx_embed,
    "keras": keras_embed,
    "equinox": lambda t, i: eqx.nn.Embedding(weight=t)(i[0, 1]),
    "equinox under vmap": lambda t, i: jax.vmap(jax.vmap(eqx.nn.Embedding(weight=t)))(i),
    "jit": jax.jit(lambda t, i: t[i]),
    "checkpoint": jax.checkpoint(lambda t, i: jnp.sin(t[i])),
    "custom_vjp": doubled_gradient,
    "cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i[0]].sum(), lambda: t[i].prod()),
    "cond with an idle branch": lambda t, i: lax.cond(i[0, 0] < 0, lambda: t[i].sum(), lambda: 1.0),
    "scan": recurrent,
    "nested scans": nested_loops,
    "cond in scan": branch_in_loop,
    "fori_loop": lambda t, i: lax.fori_loop(0, 2, lambda k, h: h * t[i[k]], jnp.ones((3, 4))),
    "map": lambda t, i: lax.map(lambda i: t[i] ** 2, i),
    "beside stop_gradient": lambda t, i: t[i] * lax.stop_gradient(t).sum(),
}
# These name the rows that they read too, though some cost the whole table.
OTHER_LOOKUPS = {
    "fixed row": lambda t, i: t[0],
    "fixed rows beside ids": lambda t, i: t[i].sum() * t[2:9:3],
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i[1, 1], 3),
    "elements": lambda t, i: t[i, i % 4],
    "part of each row": lambda t, i: t[i, :2],
    "scaled first": lambda t, i: (2 * t)[i],
    "summed first": lambda t, i: t.sum(1)[i] + t[i][..., 0],
    "transposed": lambda t, i: t.T[:, i],
    "carried and scaled": lambda t, i: lax.scan(lambda t, i: (t * 0.5, t[i]), t, i)[1],
    "unused": lambda t, i: 1.0 * i,
}
WHOLE_READS = {
    "columns": lambda t, i: t[:, i % 4],
    "every row, in parts": lambda t, i: t[1:] * t[:-1],
    "tied output layer": lambda t, i: t[i] @ t.T,
    "regularised": lambda t, i: t[i].sum() + (t**2).sum(),
    "whole in one branch": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i].sum(), lambda: t.sum()),
    "whole in a loop": lambda t, i: lax.map(lambda i: t[i].sum() * t.mean(), i),
    "weights of what is looked up": lambda t, i: (jnp.ones((20, 11)) @ t)[i],
}


def loss_of(read):
    return lambda table, ids: jnp.sin(read(table, ids)).sum()


@pytest.mark.parametrize("name", [*LOOKUPS, *OTHER_LOOKUPS, *WHOLE_READS])
def test_type_and_value(name):
    loss = loss_of((LOOKUPS | OTHER_LOOKUPS | WHOLE_READS)[name])
    expected = jax.jit(jax.value_and_grad(loss))(TABLE, IDS)
    for transform in jax.jit, lambda function: function:
        result = transform(tfl.value_and_grad(loss))(TABLE, IDS)
        assert is_sparse(result[1]) == (name not in WHOLE_READS)
        assert_close(result, expected)


def test_the_entries_of_a_vector_are_no_rows():
    assert tfl.grad(lambda x: x[0] * x[1])(jnp.arange(9.0)).tolist() == [1] + [0] * 8


def test_bfloat16_compute_stays_sparse_and_never_casts_the_table():
    loss = loss_of(lambda t, i: flax_embed(t, i, jnp.bfloat16).astype(jnp.float32))
    gradient = tfl.grad(loss)(TABLE, IDS)
    assert gradient.values.dtype == jnp.float32
    assert_close(gradient, jax.grad(loss)(TABLE, IDS), rtol=1e-2)
    assert temporaries(tfl.grad(loss), struct(10**6, 64), IDS) < MIB


@pytest.mark.parametrize("name", ["scan", "cond", "checkpoint", "custom_vjp", "equinox under vmap"])
def test_no_table_sized_buffer(name):
    assert temporaries(tfl.grad(loss_of(LOOKUPS[name])), struct(10**6, 4), IDS) < MIB


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
@pytest.mark.parametrize("wrap", [True, False])
def test_out_of_range_ids_follow_the_callers_mode(mode, wrap):
    def loss(table, ids):
        fill = {"fill_value": 0} if mode == "fill" else {}
        return jnp.sin(table.at[ids].get(mode=mode, wrap_negative_indices=wrap, **fill)).sum()

    ids = jnp.array([-1, -12, 11, 500, 3])
    assert_close(jax.jit(tfl.grad(loss))(TABLE, ids), jax.jit(jax.grad(loss))(TABLE, ids))


@pytest.mark.parametrize("shape", [(11,), (11, 2, 3), (11, 1)])
def test_tables_of_other_ranks(shape):
    table, loss = normal(1, *shape), loss_of(LOOKUPS["indexing"])
    gradient = tfl.grad(loss)(table, IDS)
    assert gradient.values.shape == (6, *shape[1:])
    assert_close(gradient, jax.grad(loss)(table, IDS))


def test_vmap_adds_batch_axes():
    loss = loss_of(LOOKUPS["indexing"])
    per_example = jax.vmap(tfl.grad(loss), (None, 0))(TABLE, IDS)
    assert per_example.values.shape == (2, 3, 4)
    assert_close(per_example, jax.vmap(jax.grad(loss), (None, 0))(TABLE, IDS))


def test_second_derivatives():
    def curvature(grad, norm):
        return jax.jit(jax.grad(lambda t: norm(grad(loss_of(recurrent))(t, IDS))))(TABLE)

    assert_close(
        curvature(tfl.grad, tfl.global_norm), curvature(jax.grad, jnp.linalg.norm), atol=1e-5
    )


def test_argnums_aux_keywords_and_control_flow_on_values():
    def loss(scale, params, *, ids):
        rows = params["table"][ids]
        return scale * (rows.sum() if rows[0, 0, 0] > 0 else rows.prod()) + params["w"], "aux"

    arguments = 2.0, {"table": TABLE, "w": 1.0}
    (value, aux), gradients = tfl.value_and_grad(loss, (1, 0), True)(*arguments, ids=IDS)
    expected = jax.value_and_grad(lambda *a: loss(*a, ids=IDS)[0], (1, 0))(*arguments)
    assert aux == "aux"
    assert_close((value, gradients), expected)


def test_backward_rule_that_branches_on_values():
    @jax.custom_vjp
    def gate(x):
        return x

    gate.defvjp(lambda x: (x, None), lambda _, g: (2 * g if g > 0 else g,))
    assert_close(
        tfl.grad(lambda t: gate(t[IDS].sum()))(TABLE), jax.grad(lambda t: 2 * t[IDS].sum())(TABLE)
    )


def test_forcing_the_type():
    params = {"a": TABLE, "b": TABLE, "unused": TABLE, "w": TABLE}

    def loss(p):
        return (p["a"][IDS] * p["b"][IDS]).sum() * p["w"].sum()

    gradients = tfl.grad(loss, sparse={"a": True, "b": False, "unused": True, "w": "auto"})(params)
    assert [is_sparse(g) for g in gradients.values()] == [True, False, True, False]
    assert_close(gradients, jax.grad(loss)(params))
    with pytest.raises(ValueError, match=r"input\['w'\].*not read only through row lookups"):
        tfl.grad(loss, sparse=True)(params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfl.grad(lambda t: t)(TABLE), TypeError, "real scalar"),
        (lambda: tfl.grad(lambda t: (t.sum(), 1))(TABLE), TypeError, "has_aux"),
        (lambda: tfl.grad(jnp.sum)(IDS), TypeError, "int32"),
        (lambda: tfl.grad(jnp.sum, 1)(TABLE), TypeError, "argnums"),
        (lambda: tfl.grad(jnp.sum, sparse="yes"), ValueError, "'yes'"),
        (lambda: tfl.grad(jnp.sum, sparse={"a": True})(TABLE), ValueError, "prefix"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_float64(x64):
    table, loss = normal(0, 11, 4, dtype=np.float64), loss_of(recurrent)
    assert_close(tfl.grad(loss)(table, IDS.astype(int)), jax.grad(loss)(table, IDS), 1e-12, 1e-14)


def test_a_lookup_in_aux_does_not_make_xla_copy_the_table():
    def step(table, ids):
        gradient, aux = tfl.grad(lambda t: (t[ids].sum(), t[ids + 1].mean()), has_aux=True)(table)
        return table - gradient, aux

    assert temporaries(step, struct(10**6, 4), IDS, donate=0) < MIB


def test_a_backward_rule_that_ignores_its_cotangent_keeps_its_gradient():
    total = jax.custom_vjp(lambda x: x.sum())
    total.defvjp(lambda x: (x.sum(), x), lambda x, _: (3 * x,))
    v = tfl.Variable([1.0, 2.0])
    with tfl.GradientTape() as tape:
        loss = jax.jit(total)(v)
    assert tfl.grad(total)(v.value).tolist() == tape.gradient(loss, v).tolist() == [3, 6]
    with pytest.raises(ValueError, match="not read only through row lookups"):
        tfl.grad(total, sparse=True)(v.value)


def test_a_gradient_that_a_custom_rule_stops_can_be_sparse():
    stop = jax.custom_vjp(lambda x: x)
    stop.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.zeros_like(cotangent),))
    assert tfl.grad(lambda x: stop(2 * x).sum(), sparse=True)(jnp.ones(3)).indices.size == 0
