"""Steps become a few launches, and a launch behaves as the equations in it would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tensorflow_lite_py import kernels
from tensorflow_lite_py._jaxprs import nested_equations
from tests.recommender_step import make_step
from tests.support import assert_close, integers, normal, struct, temporaries

TABLE, IDS, ROWS = normal(0, 50, 4), jnp.array([7, 3, 7, 49]), normal(1, 4, 4)
STEPS = {
    "sparse_adagrad": (tfl.value_and_grad, tfl.optimizers.sparse_adagrad(0.1)),
    "row-wise": (tfl.value_and_grad, tfl.optimizers.sparse_adagrad(0.1, rowwise=True)),
    "lazy AdamW": (tfl.value_and_grad, tfl.optimizers.lazy(optax.adamw(lambda step: 1 / step))),
    "rounding": (tfl.value_and_grad, tfl.optimizers.stochastic_rounding(optax.adagrad(0.1))),
    "sparse": (tfl.value_and_grad, tfl.optimizers.sparse(optax.adagrad(0.1))),
    "row_sparse": (jax.value_and_grad, optax.adagrad(0.1)),
}


def launches(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().count('target="tfl_launch')


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", STEPS)
def test_an_update_is_one_launch_for_all_tables_and_holds_no_copy_of_the_rows(native, name, dtype):
    (grad, tx), tables = STEPS[name], [struct(10**5 + i, 64, dtype=dtype) for i in range(3)]

    def loss(tables, ids):
        return sum(jnp.sin(table[ids]).sum() for table in tables)

    step = make_step(grad, tx, loss)
    arguments = tables, jax.eval_shape(tx.init, tables), struct(4096, dtype=jnp.int32)
    step = tfl.row_sparse(step) if name == "row_sparse" else step
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    # Grouping, and the update. Outside row_sparse, each table reads and adds its own rows.
    assert program.as_text().count('target="tfl_launch') == (2 if name == "row_sparse" else 2 + 6)
    assert program.memory_analysis().temp_size_in_bytes < 2.6 * 3 * 4096 * 64 * 4


def test_a_keras_optimizer_is_fused_too(native):
    keras = pytest.importorskip("keras")
    variable, optimizer = keras.Variable(jnp.zeros((1000, 4))), keras.optimizers.Adagrad()
    optimizer.build([variable])

    @tfl.row_sparse
    def step(table, state):
        gradient = jax.grad(lambda table: jnp.sin(table[IDS]).sum())(table)
        return optimizer.stateless_apply(state, [gradient], [table])

    equations = jax.make_jaxpr(step)(variable.value, [v.value for v in optimizer.variables]).eqns
    (update,) = [eqn for eqn in equations if eqn.primitive is kernels.launch_p][-1].params["jobs"]
    assert {jax.lax.sqrt_p, kernels.add_rows_p} <= {eqn.primitive for eqn in update.eqns}
    assert [aval.shape for aval in update.out_avals] == [(1000, 4)] * 2


def test_a_bags_gradient_is_never_spread_over_its_slots(native):
    def step(table, ids):
        return table - tfl.grad(lambda t: jnp.sin(tfl.embedding_bag(t, ids)).sum())(table)

    table, ids = struct(10**6, 64), struct(1024, 20, dtype=jnp.int32)
    plain = tfl.row_sparse(
        lambda t, i: t - 0.1 * jax.grad(lambda t: jnp.sin(tfl.embedding_bag(t, i)).sum())(t)
    )
    for function in step, plain:
        assert temporaries(function, table, ids, donate=0) < 0.25 * ids.size * 64 * 4


WEIGHTS = normal(2, 6, 5, 1, 1)
PRODUCTS = {  # of rows that are [6, 5, 2, 3], and the rows in their gradient, if it has factors
    "dot products": (lambda x: (x * normal(3, 6, 5, 2, 3)).sum((2, 3)), 30),
    "a negated mean": (lambda x: -x.mean(1), 6),
    "a weighted bag": (lambda x: (x * WEIGHTS).sum(1), 6),
    "a sum of all": (lambda x: (-x).sum((0, 1)), 1),
    "a sum over the first axis": (lambda x: (x * WEIGHTS).sum(0), 30),
    "a sum of half a row": (lambda x: (x * WEIGHTS).sum((1, 3)), None),
    "scaled columns": (lambda x: (x * jnp.arange(3.0)).sum(1), None),
    "reshaped rows": (lambda x: (x.reshape(6, 10, 3) * WEIGHTS[:, 0]).sum(1), None),
}


@pytest.mark.parametrize("route", ["tfl.grad", "row_sparse"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_gradient_is_held_as_its_factors(name, route):
    (combine, count), table, ids = PRODUCTS[name], normal(0, 500, 2, 3), integers(1, 9, 6, 5)

    def step(table, grad=jax.grad):
        return table - grad(lambda table: jnp.sin(combine(table[ids])).sum())(table)

    ours = tfl.row_sparse(step) if route == "row_sparse" else lambda x: step(x, tfl.grad)
    traced = jax.jit(ours).trace(table)
    assert_close(traced.lower().compile()(table), jax.jit(step)(table), atol=1e-5)
    launches = (x for x in nested_equations(traced.jaxpr) if x.primitive is kernels.launch_p)
    equations = (eqn for x in launches for job in x.params["jobs"] for eqn in job.eqns)
    (sums,) = (eqn for eqn in equations if eqn.primitive is kernels.sum_rows_p)
    held = [x.aval.shape[0] for x in sums.invars[1:]]
    assert held == ([count, 30] if count else [30])


def test_an_op_that_the_library_lacks_is_left_to_xla():
    def update(gradient, state, params=None):
        return jnp.tanh(gradient) + state, state * jnp.exp(gradient)

    tx = tfl.optimizers.lazy(optax.GradientTransformation(jnp.ones_like, update))
    gradient = tfl.IndexedSlices(ROWS, IDS, TABLE.shape)
    updates, state = jax.jit(tx.update)(gradient, TABLE)
    dense, touched = gradient.to_dense(), np.isin(np.arange(50), IDS)[:, None]
    assert_close((updates, state), ((np.tanh(dense) + TABLE) * touched, TABLE * np.exp(dense)))


@kernels.fuse
def two_updates(first, second, rows, rate):
    ids, owners = kernels.group_ids(IDS, len(first))
    sums = kernels.sum_rows(owners, [kernels.Term(rows)], len(ids))
    steps = sums * kernels.take_rows(first, ids)
    return kernels.add_rows(first, ids, sums), kernels.add_rows(second, ids, steps * rate)


def two_updates_by_hand(first, second, rows, rate):
    sums = jnp.zeros_like(first).at[IDS].add(rows)
    return first + sums, second + sums * first * rate


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *x: jax.jvp(f, x, x),
        lambda f: jax.grad(lambda *x: jnp.sin(sum(f(*x))).sum(), (0, 1, 2, 3)),
        lambda f: lambda *x: jax.vmap(f, (None, None, None, 0), (None, 0))(*x[:3], x[2][0]),
        lambda f: lambda *x: jax.vmap(f, (2, None, None, None))(jnp.stack(x[:2], 2), *x[1:]),
    ],
    ids=["jvp", "grad", "vmap of one result", "vmap of a table"],
)
def test_a_launch_can_be_transformed(transform):
    arguments = TABLE, 2 * TABLE, ROWS, jnp.float32(0.5)
    expected = transform(two_updates_by_hand)(*arguments)
    assert_close(jax.jit(transform(jax.jit(two_updates)))(*arguments), expected)


def test_lookups_bags_and_sums_can_be_transposed():
    ids, weights = integers(0, 50, 3, 2), normal(2, 3, 2)

    def ours(table, rows):
        bags = tfl.embedding_bag(table, ids, weights) + tfl.embedding_lookup(table, ids[:, 0])
        return bags, tfl.IndexedSlices(rows, IDS, TABLE.shape).to_dense()

    def plain(table, rows):
        bags = (table[ids] * weights[..., None]).sum(1) + table[ids[:, 0]]
        return bags, jnp.zeros_like(TABLE).at[IDS].add(rows)

    assert_close(*(jax.linear_transpose(f, TABLE, ROWS)((ROWS[:3], TABLE)) for f in (ours, plain)))


def test_a_write_that_nobody_wants_copies_no_table():
    table = struct(10**5, 4)
    wanted = temporaries(lambda *x: two_updates(*x)[1], table, table, ROWS, 0.5, donate=1)
    assert wanted < table.size


def test_effects_keep_their_order():
    seen = []

    def note(label, x):
        jax.debug.callback(lambda _: seen.append(label), x, ordered=True)

    @jax.jit
    @kernels.fuse
    def function(table):
        note("first", table[0])
        note("second", rows := kernels.look_up(table, IDS))
        note("third", table[1])
        return kernels.look_up(rows, IDS % 4)

    function(TABLE)
    jax.effects_barrier()
    assert seen == ["first", "second", "third"]


def test_the_old_table_can_be_read_after_the_new_one():
    @jax.jit(donate_argnums=0)
    @kernels.fuse
    def function(table):
        new = kernels.set_rows(table, IDS[1:], ROWS[1:])
        where = (kernels.look_up(new, IDS)[:, 0] > 99) + IDS
        return new, kernels.look_up(table, where)

    assert_close(function(TABLE + 0), (TABLE.at[IDS[1:]].set(ROWS[1:]), TABLE[IDS]))


@pytest.mark.parametrize("height", [4, 50], ids=["as many rows as ids", "more rows"])
@pytest.mark.parametrize("lookup", [tfl.embedding_lookup, lambda table, ids: table[ids]])
def test_checkify_sees_wrong_ids_in_a_fused_step(lookup, height):
    step = tfl.row_sparse(lambda table, ids: lookup(table, ids).sum())
    checked = jax.jit(checkify.checkify(step, checkify.index_checks))
    assert checked(TABLE[:height], IDS % height)[0].get() is None
    assert "out-of-bounds" in checked(TABLE[:height], IDS + 1)[0].get()


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_a_users_gather_keeps_its_mode(mode):
    def read(table):
        return table.at[jnp.array([-51, -1, 3, 50, 51])].get(mode=mode)

    def with_gradient(read):
        return jax.jit(lambda t: (read(t), jax.grad(lambda t: read(t).sum())(t)))(TABLE)

    assert_close(with_gradient(tfl.row_sparse(read)), with_gradient(read))


def test_a_program_that_xla_partitions_is_plain_but_each_shard_is_native(native):
    mesh = Mesh(jax.devices("cpu")[:2], "i")
    table = jax.device_put(TABLE, NamedSharding(mesh, P()))

    def add(table, ids):
        return table + tfl.IndexedSlices(jnp.ones((len(ids), 4)), ids, table.shape)

    by_shards = jax.shard_map(add, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    assert launches(add, table, IDS) == 0
    assert launches(by_shards, table, IDS) == 2
    expected = np.concatenate([TABLE.at[ids].add(1) for ids in IDS.reshape(2, 2)])
    assert_close(jax.jit(by_shards)(table, IDS), expected)


@pytest.mark.parametrize("read", [tfl.embedding_lookup, tfl.embedding_bag])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, tfl.row_sparse], ids=["", "jit", "row_sparse"]
)
def test_a_table_that_is_computed_is_never_built_for_the_library(native, read, wrap):
    table, ids = struct(10**5, 16, dtype="int8"), struct(64, 4, dtype=jnp.int32)
    dequantised = temporaries(lambda t, i: wrap(read)(t.astype("float32") / 8, i), table, ids)
    assert dequantised < table.size / 10
    assert launches(read, struct(10**5, 16), ids) == 1


def in_shards(read):
    mesh = Mesh(jax.devices("cpu")[:2], "i")
    return jax.shard_map(read, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))


NESTINGS = {
    "scan": lambda read: lambda table, ids: jax.lax.map(lambda ids: read(table, ids), ids),
    "jit": lambda read: jax.jit(lambda *x: read(*x)),
    "shard_map": in_shards,
    "jit in a shard_map": lambda read: in_shards(jax.jit(lambda *x: read(*x))),
}


@pytest.mark.parametrize("read", [tfl.embedding_lookup, tfl.embedding_bag])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_nested_lookup_is_native_unless_its_table_is_computed(native, read, nesting):
    nest, arguments = NESTINGS[nesting], (struct(10**5, 16), struct(64, 4, dtype=jnp.int32))
    assert launches(nest(read), *arguments) == 1
    assert launches(lambda table, ids: nest(read)(jnp.sin(table), ids), *arguments) == 0


def test_a_scan_over_a_stack_copies_none_of_its_tables(native):
    def read(*stacks):
        return jax.lax.map(lambda x: tfl.embedding_lookup(*x), stacks)

    assert temporaries(read, struct(3, 10**5, 16), struct(3, 64, dtype=jnp.int32)) < 10**5


GATHERS = {
    "indexing": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "clipped": lambda table, ids: table.at[ids].get(mode="clip"),
    "in a jit": jax.jit(lambda table, ids: 2 * table[ids]),
}


@pytest.mark.parametrize("name", GATHERS)
def test_grad_reads_rows_with_the_library(native, name):
    def loss(table, ids):
        rows = GATHERS[name](table, ids)
        return jnp.sin(jnp.nan_to_num(rows)).sum(), rows

    ids = jnp.array([[7, -1, 7], [50, 49, -51]])
    assert launches(lambda *x: tfl.grad(loss, has_aux=True)(*x)[1], TABLE, ids) == 1
    assert_close(*(jax.jit(x.grad(loss, has_aux=True))(TABLE, ids) for x in (tfl, jax)))


def test_a_loss_may_keep_what_does_not_depend_on_its_inputs():
    def step(grad, table, key):
        def loss(table):
            nonlocal key
            key, own = jax.random.split(key)
            return (table[IDS] * jax.random.normal(own, ROWS.shape)).sum()

        return grad(loss)(table), jax.random.key_data(key)

    found = (jax.jit(step, static_argnums=0)(x.grad, TABLE, jax.random.key(0)) for x in (tfl, jax))
    assert_close(*found)


def test_settings_scoped_inside_jit_reach_the_lowering():
    @jax.jit
    def function(x):
        with jax.enable_x64():
            slices = tfl.IndexedSlices(jnp.full(2, 2**-40, jnp.float64), [1, 1], (3,))
            wide = x.astype(jnp.float64)
            return (wide + slices - wide).astype(jnp.float32)

    with jax.numpy_dtype_promotion("strict"):
        assert function(jnp.ones(3)).tolist() == [0, 2**-39, 0]
