from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tests.autodiff.test_grad import LOOKUPS, flax_embed, loss_of
from tests.recommender_step import make_step, pairwise_loss
from tests.support import (
    BFLOAT16,
    MIB,
    assert_close,
    import_nnx,
    integers,
    normal,
    struct,
    temporaries,
)

IDS = jnp.array([[1, 7, 7], [4, 10, 1]])
CLIPPED_ADAGRAD = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1))
SCHEDULE = optax.cosine_decay_schedule(0.1, 10)


def check(step, arguments_for, donate=(0, 1), tolerance=1e-5):
    """Small: the wrapped step gives the plain results. Large: it makes no table-sized buffer."""
    arguments = arguments_for(200)
    wrapped = jax.jit(tfl.row_sparse(step, strict=True))(*arguments)
    assert_close(wrapped, jax.jit(step)(*arguments), tolerance, tolerance)
    large = jax.eval_shape(lambda: arguments_for(10**6))
    assert temporaries(tfl.row_sparse(step), *large, donate=donate) < MIB / 2


def table_of(rows, *row_shape, dtype=jnp.float32):
    shape = (rows, *row_shape)
    return jnp.sin(jnp.arange(np.prod(shape), dtype=jnp.float32)).reshape(shape).astype(dtype)


def one_table(tx, *row_shape, dtype=jnp.float32, ids=IDS):
    def arguments_for(rows):
        table = table_of(rows, *row_shape, dtype=dtype)
        return table, tx.init(table), ids

    return arguments_for


@pytest.mark.parametrize("name", [name for name in LOOKUPS if name != "beside stop_gradient"])
def test_every_kind_of_lookup(name):
    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss_of(LOOKUPS[name]))
    check(step, one_table(CLIPPED_ADAGRAD, 4))


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        optax.chain(optax.clip(0.5), optax.adagrad(SCHEDULE)),
        optax.inject_hyperparams(optax.adagrad)(SCHEDULE),
        optax.inject_hyperparams(optax.sgd)(0.1),
        optax.apply_if_finite(CLIPPED_ADAGRAD, 3),
        optax.chain(tfl.optimizers.clip_by_global_norm(1), tfl.optimizers.sparse_adagrad(0.1)),
        optax.chain(tfl.optimizers.clip_by_value(-0.5, 0.5), optax.sgd(0.1)),
        optax.chain(tfl.optimizers.clip_by_norm(1), tfl.optimizers.clip_by_average_norm(1e-4)),
        tfl.optimizers.sparse_adagrad(0.1, rowwise=True),
        tfl.optimizers.sparse(CLIPPED_ADAGRAD),
    ],
)
@pytest.mark.parametrize("grad", [jax.value_and_grad, tfl.value_and_grad])
def test_optimizers(tx, grad):
    if grad is tfl.value_and_grad:
        tx = tfl.optimizers.sparse(tx)
    check(make_step(grad, tx, loss_of(LOOKUPS["take"])), one_table(tx, 4))


def test_a_bias_table():
    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss_of(LOOKUPS["twice"]))
    check(step, one_table(CLIPPED_ADAGRAD))


def test_bfloat16_compute_inside_a_loop():
    def read(table, ids):
        narrow = table.astype(jnp.bfloat16)
        return lax.map(lambda i: narrow[i], ids).astype(jnp.float32)

    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss_of(read))
    check(step, one_table(CLIPPED_ADAGRAD, 4), tolerance=1e-2)


@pytest.mark.parametrize("stored", ["float32", BFLOAT16])
def test_flax_with_bfloat16_compute(stored):
    tx, read = optax.adagrad(0.1), partial(flax_embed, dtype=jnp.bfloat16)
    step = make_step(jax.value_and_grad, tx, loss_of(read))
    check(step, one_table(tx, 4, dtype=stored), tolerance=1e-2)


def test_padded_bags_with_a_row_norm():
    def read(table, ids):
        return tfl.embedding_bag(table, ids, padding_id=7) + tfl.embedding_lookup(
            table, ids[:, 0], max_norm=1
        )

    check(
        make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss_of(read)), one_table(CLIPPED_ADAGRAD, 4)
    )


def test_micro_batches_summed_in_a_scan():
    def accumulated(loss):
        def value_and_grad(table, ids):
            def add(total, ids):
                return total + jax.grad(loss)(table, ids) / 2, loss(table, ids)

            total, values = lax.scan(add, jnp.zeros_like(table), ids)
            return values.mean(), total

        return value_and_grad

    step = make_step(accumulated, CLIPPED_ADAGRAD, loss_of(LOOKUPS["take"]))
    check(step, one_table(CLIPPED_ADAGRAD, 4))


@pytest.mark.parametrize("loop", ["scan", "while", "unrolled"])
def test_many_steps_in_one_call(loop):
    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss_of(LOOKUPS["take"]))

    def steps(table, state, ids):
        if loop == "scan":
            return lax.scan(lambda carry, i: (step(*carry, i)[:2], None), (table, state), ids)[0]
        if loop == "while":
            return lax.fori_loop(
                0, ids[0, 0] + 1, lambda k, c: step(*c, ids[k])[:2], (table, state)
            )
        for i in [*ids, *ids]:
            table, state, _ = step(table, state, i)
        return table, state

    check(steps, one_table(CLIPPED_ADAGRAD, 4))


def test_keeping_the_old_table_when_the_gradient_is_not_finite():
    def step(table, scale, ids):
        gradient = jax.grad(loss_of(LOOKUPS["take"]))(table, ids) / scale
        return jnp.where(jnp.isfinite(gradient).all(), table - gradient, table)

    for scale in 2.0, 0.0:
        check(step, lambda rows, s=scale: (table_of(rows, 4), jnp.float32(s), IDS), donate=0)


def test_a_linear_loss_does_not_make_xla_copy_the_table():
    tx = optax.sgd(0.1)
    check(make_step(jax.value_and_grad, tx, lambda t, i: t[i].sum()), one_table(tx, 4))


def test_flax_train_state_with_26_tables():
    class Model(nn.Module):
        rows: int

        @nn.compact
        def __call__(self, ids):
            sizes = [self.rows, 5] * 13  # every other table is too small to be worth it
            rows = [
                nn.Embed(size, 2, embedding_init=nn.initializers.ones)((ids + i) % size)
                for i, size in enumerate(sizes)
            ]
            return nn.Dense(1)(jnp.concatenate(rows, -1))

    def arguments_for(rows):
        model = Model(rows)
        params = jax.jit(model.init)(jax.random.key(0), IDS)
        return TrainState.create(apply_fn=model.apply, params=params, tx=CLIPPED_ADAGRAD), IDS

    def step(state, ids):
        return state.apply_gradients(
            grads=jax.grad(lambda p: (state.apply_fn(p, ids) ** 2).sum())(state.params)
        )

    check(step, arguments_for, donate=0)


def test_nnx_split_and_merge():
    nnx = import_nnx()

    def arguments_for(rows):
        model = nnx.Embed(rows, 4, rngs=nnx.Rngs(0))
        graph, state = nnx.split((model, nnx.Optimizer(model, CLIPPED_ADAGRAD, wrt=nnx.Param)))
        return state, graph, IDS

    def step(state, graph, ids):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(ids)).sum())(model))
        return nnx.state((model, optimizer))

    check(step, arguments_for, donate=0)


def test_equinox_with_its_non_array_leaves():
    def step(model, state, ids):
        loss = eqx.filter_value_and_grad(lambda model: jax.vmap(model)(ids.ravel()).sum())
        value, gradients = loss(model)
        updates, state = CLIPPED_ADAGRAD.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    model = eqx.nn.Sequential([eqx.nn.Embedding(weight=table_of(200, 4)), eqx.nn.Lambda(jnp.sin)])
    arguments = model, CLIPPED_ADAGRAD.init(eqx.filter(model, eqx.is_array)), IDS
    wrapped = eqx.filter_jit(tfl.row_sparse(step, strict=True))(*arguments)
    assert wrapped[0].layers[1].fn is jnp.sin
    assert_close(*eqx.filter((wrapped, step(*arguments)), eqx.is_array))


def test_a_keras_model():
    keras = pytest.importorskip("keras")
    with jax.ensure_compile_time_eval():
        model = keras.Sequential([keras.layers.Embedding(200, 4), keras.layers.Dense(1)])
        model.build(IDS.shape)
    step = make_step(
        jax.value_and_grad,
        CLIPPED_ADAGRAD,
        lambda w, i: (model.stateless_call(w, [], i)[0] ** 2).sum(),
    )
    weights = [variable.value for variable in model.trainable_variables]
    arguments = weights, CLIPPED_ADAGRAD.init(weights), IDS
    assert_close(jax.jit(tfl.row_sparse(step, strict=True))(*arguments), step(*arguments))


def test_a_dense_table_does_not_hold_back_a_sparse_one():
    tx = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(
            {"a": optax.adamw(0.1), "b": optax.adagrad(0.1)}, {"users": "a", "items": "b"}
        ),
    )

    def arguments_for(rows):
        params = {"users": table_of(100, 4), "items": table_of(rows, 4)}
        return params, tx.init(params), integers(0, 100, 3, 5)

    step = make_step(jax.value_and_grad, tx, pairwise_loss)
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments_for(100)), step(*arguments_for(100)))
    assert [t.sparse for t in tfl.explain(step, *arguments_for(100)).tables] == [True, False]
    large = jax.eval_shape(lambda: arguments_for(10**6))
    assert temporaries(tfl.row_sparse(step), *large, donate=(0, 1)) < MIB


def test_a_step_with_no_lookups_compiles_to_the_same_program():
    tx, weights = optax.adam(0.1), normal(0, 8, 8)
    step = make_step(jax.value_and_grad, tx, lambda w, x: jax.nn.relu(x @ w).sum())
    plain, wrapped = (
        jax.jit(f).lower(weights, tx.init(weights), weights).as_text()
        for f in (step, tfl.row_sparse(step))
    )
    assert wrapped == plain


def test_callbacks_keys_static_arguments_and_donation_pass_through():
    seen = []

    def step(table, key, ids, *, mode):
        def loss(table):
            def body(total, i):
                jax.debug.callback(lambda i: seen.append(i.tolist()), i, ordered=True)
                return total + (table[i] * jax.random.normal(key, (3, 4))).sum(), None

            return lax.scan(body, 0.0, ids)[0]

        assert mode == "train"
        return table - jax.grad(loss)(table), jax.random.fold_in(key, 1)

    table = table_of(200, 4)
    expected = step(table, jax.random.key(0), IDS, mode="train")
    jax.effects_barrier()
    seen.clear()
    wrapped = jax.jit(tfl.row_sparse(step), static_argnames="mode", donate_argnames="table")
    assert_close(wrapped(table, jax.random.key(0), IDS, mode="train"), expected)
    jax.effects_barrier()
    assert seen == IDS.tolist()
    assert table.is_deleted()


def test_declared_shardings_pass_through():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    by_rows = NamedSharding(mesh, P("i"))

    @partial(jax.jit, out_shardings=by_rows)
    def step(table, ids):
        gradient = jax.grad(loss_of(LOOKUPS["take"]))(table, ids)
        return table - lax.with_sharding_constraint(gradient, by_rows)

    arguments = np.asarray(table_of(200, 4)), np.asarray(IDS)
    result = jax.jit(tfl.row_sparse(step, strict=True))(*arguments)
    assert result.sharding.is_equivalent_to(by_rows, 2)
    assert_close(result, step(*arguments))


def test_vmap_and_derivatives_of_a_wrapped_step():
    def step(table, limit, ids):
        gradient = jax.grad(lambda t: (t[ids] ** 2).sum() / 2)(table)
        return jnp.sin(table - tfl.clip_by_value(gradient, -limit, limit)).sum()

    table = table_of(200, 4).at[4].set(0.5)  # on the bound, where only the custom rule is right

    def transformed(step):
        return jax.jit(jax.vmap(jax.grad(step, (0, 1)), (None, None, 0)))(table, 0.5, IDS)

    assert_close(transformed(tfl.row_sparse(step)), transformed(step))


def test_the_flax_main_step_stays_under_32_mib():
    def loss(params, batch):
        user, liked, other = map(
            flax_embed, (params[k] for k in ("users", "items", "items")), batch
        )
        return jax.nn.softplus((user * (other - liked)).sum(-1)).sum()

    params = dict.fromkeys(["users", "items"], struct(10**6, 64))
    arguments = (
        params,
        jax.eval_shape(CLIPPED_ADAGRAD.init, params),
        struct(3, 4096, dtype=jnp.int32),
    )
    step = tfl.row_sparse(make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss))
    assert temporaries(step, *arguments, donate=(0, 1)) < 32 * MIB


def gradient_of(table, ids):
    return jax.grad(lambda table: (table[ids] ** 2).sum())(table)


def on_two_devices(function, in_specs):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=P())


def rebinds_its_batch(table, batch):
    batch["ids"] = batch["ids"] % 5
    return table - gradient_of(table, batch["ids"])


def checkpointed_on_replicas(table, ids):
    def loss(params):
        layer = jax.checkpoint(lambda p: (jnp.tanh(p[0][ids]) @ jnp.tanh(p[1])).sum())
        return lax.psum(layer(params), "i")

    return jax.grad(loss)((table, table[0]))


def with_a_ref(table, ids):
    steps = jax.new_ref(0.0)

    def step(table):
        steps[...] += 1
        return table - tfl.clip_by_norm(gradient_of(table, ids), 1.0)

    return tfl.row_sparse(step)(table), steps[...]


AWKWARD = {
    "a column added to a gradient": lambda t, i: t[:, :1] + gradient_of(t, i),
    "a column added to zeros": lambda t, i: (t[i], t[:, :1] + jnp.zeros_like(t)),
    "inf times zero": lambda t, i: (t[i], jnp.isfinite((t.at[99].set(jnp.inf) * 0).sum())),
    "a batched while": lambda t, i: jax.vmap(
        lambda n: lax.fori_loop(0, n, lambda k, s: s + t[k], t[0])
    )(i[0]),
    "pmean under vmap": lambda t, i: jax.vmap(
        lambda i: t - lax.pmean(gradient_of(t, i), "v"), axis_name="v"
    )(i),
    "checkpoint in shard_map": lambda t, i: on_two_devices(checkpointed_on_replicas, (P(), P("i")))(
        t, i
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_programs(name):
    arguments = np.asarray(table_of(200, 4)), np.asarray(IDS)
    assert_close(
        jax.jit(tfl.row_sparse(AWKWARD[name]))(*arguments), jax.jit(AWKWARD[name])(*arguments)
    )


def test_a_step_may_rebind_an_entry_of_its_batch():
    check(rebinds_its_batch, lambda rows: (table_of(rows, 4), {"ids": IDS}), donate=0)


def test_a_step_may_close_over_a_ref():
    table = table_of(200, 4)
    gradient = gradient_of(table, IDS)
    assert_close(jax.jit(with_a_ref)(table, IDS), (table - gradient / jnp.linalg.norm(gradient), 1))


def test_a_whole_step_inside_shard_map():
    step = on_two_devices(lambda table, ids: table - gradient_of(table, ids), (P(), P("i")))
    check(step, lambda rows: (table_of(rows, 4), IDS), donate=0)


def test_constant_results_are_arrays():
    results = tfl.row_sparse(lambda table: (table[IDS], jnp.zeros(())))(table_of(200, 4))
    assert all(isinstance(result, jax.Array) for result in results)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_16_bit_sum_counts_every_untouched_row(dtype):
    def step(table, ids):
        slope = jax.grad(lambda t: t[ids].sum())(table)
        return jnp.sum(abs(slope) + 2**-10, dtype=dtype)

    total = jax.jit(tfl.row_sparse(step))(jnp.ones((100_000, 2), dtype), jnp.array([1, 1, 3]))
    assert total == jnp.array(200_000 / 1024 + 6, dtype)
