from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tests.recommender_step import make_step
from tests.support import MIB, assert_close, import_nnx, normal, temporaries


def homes_of(ids, rows):
    """As docs/raw-ids.md gives them."""
    keys, count = tfl.id_keys(ids), -(-rows // 32)
    first = np.asarray(tfl.hash_ids(keys, rows, seed=0x766F6361)) // 32
    second = (first + 1 + tfl.hash_ids(keys, max(count - 1, 1), seed=0x766F6362)) % count
    return dict(zip(ids, zip(first.tolist(), second.tolist(), strict=True), strict=True))


def labels(height):
    return {"owner": jnp.full(height, -1), "other": jnp.arange(5.0)}


@pytest.mark.parametrize(("rows", "min_count"), [(5, 1), (70, 1), (70, 3)])
def test_it_keeps_its_promises_against_a_dict(rows, min_count, tmp_path):
    """Each row is labelled with its key when it is admitted. Halfway, the vocabulary grows."""
    vocabulary, rng = tfl.Vocabulary(rows, min_count=min_count), np.random.default_rng(rows)
    universe = [low + (high << 32) for low in range(20) for high in range(20)]
    homes, tree = homes_of(universe, rows), labels(rows)
    state, live, seen_at, sightings, evictions = vocabulary.init(), {}, {}, Counter(), 0

    def current():
        found = vocabulary.lookup(state, tfl.id_keys(universe)).tolist()
        return {key: row for key, row in zip(universe, found, strict=True) if row >= 0}

    for step in range(150):
        if step == 75:
            vocabulary, state, tree = vocabulary.grow(state, tree, rows := rows + 31, labels)
            assert current().keys() == live.keys()
            assert (tree["owner"] >= 0).sum() == len(live)
            live, homes = current(), homes_of(universe, rows)
        if step == 100:
            tfl.save_checkpoint(tmp_path, step, (state, tree))
            state, tree = tfl.restore_checkpoint(tmp_path, (vocabulary.init(), labels(rows)))
        pool = [-1, *rng.choice(universe, rng.choice([3, 40, 400]))]
        batch = rng.choice(pool, 300).tolist()
        ids, fresh, state = vocabulary.update(state, tfl.id_keys(batch))
        now, owners = current(), np.array(tree["owner"])
        sightings.update(key for key in batch if key not in live)
        seen_at |= dict.fromkeys(batch, step)
        admitted, evicted = now.keys() - live.keys(), live.keys() - now.keys()
        owners[[now[x] for x in admitted]] = [universe.index(x) for x in admitted]
        tree = tree | {"owner": owners}

        assert ids.tolist() == [now.get(key, -1) for key in batch]
        assert all(universe[owners[row]] == key for key, row in now.items())
        assert np.flatnonzero(vocabulary.occupied(state)).tolist() == sorted(now.values())
        assert all(now[key] == live[key] for key in now.keys() & live.keys())
        assert sorted(x for x in fresh.tolist() if x != -1) == sorted(now[x] for x in admitted)
        assert all(key in batch and sightings.pop(key) >= min_count for key in admitted)
        members = [[x for x in now if now[x] // 32 == i] for i in range(-(-rows // 32))]
        is_full = [len(x) == min(32, rows - 32 * i) for i, x in enumerate(members)]
        for key in evicted:
            assert key not in batch and is_full[bucket := live[key] // 32]
            assert seen_at[key] <= min(seen_at[x] for x in members[bucket])
        for key in set(batch) - now.keys() - {-1} if min_count == 1 else ():
            assert all(is_full[x] and {*members[x]} <= {*batch} for x in homes[key])
        live, evictions = now, evictions + len(evicted)
    assert evictions > 100 and tree["other"].tolist() == [0, 1, 2, 3, 4]


def test_a_batch_is_placed_as_if_one_key_at_a_time():
    """So the rows do not depend on how many keys are tried at once."""
    vocabulary, ids = (
        tfl.Vocabulary(1000),
        np.random.default_rng(0).integers(0, 2000, 1500).tolist(),
    )
    empty = [[*range(i, min(i + 32, 1000))] for i in range(0, 1000, 32)]
    homes, rows = homes_of(ids, 1000), {}
    for key in dict.fromkeys(ids):
        first, second = (empty[bucket] for bucket in homes[key])
        home = second if len(first) < min(8, len(second)) else first
        rows[key] = home.pop() if home else -1
    found = vocabulary.update(vocabulary.init(), tfl.id_keys(ids))[0]
    assert found.tolist() == [rows[key] for key in ids] and -1 in found


def test_a_key_is_admitted_at_exactly_its_count_and_the_step_may_wrap_round():
    vocabulary, rng = tfl.Vocabulary(100, min_count=3), np.random.default_rng(0)
    state, counts = vocabulary.init()._replace(step=jnp.uint32(2**32 - 3)), np.zeros(30)
    for _ in range(8):
        batch = np.pad(rng.integers(0, 30, 12), (0, 116), constant_values=-1)
        np.add.at(counts, batch[:12], 1)
        ids, _, state = vocabulary.update(state, tfl.id_keys(batch))
        assert (np.asarray(ids)[:12] >= 0).tolist() == (counts[batch[:12]] >= 3).tolist()


@pytest.mark.parametrize("stride", [1, 2**32])
@pytest.mark.parametrize("grows", [False, True])
def test_nine_tenths_full_every_key_has_a_row(stride, grows):
    keys, vocabulary = tfl.id_keys(np.arange(36_000) * stride), tfl.Vocabulary(40_000)
    vocabulary = tfl.Vocabulary(34_000) if grows else vocabulary
    state = vocabulary.init()
    for i, batch in enumerate(np.split(keys, 12)):
        if grows and i == 10:
            vocabulary, state, _ = vocabulary.grow(state, labels(34_000), 40_000, labels)
        state = vocabulary.update(state, batch)[2]
    assert (vocabulary.lookup(state, keys) >= 0).all()


def test_a_full_vocabulary_grows_by_one_row_and_keeps_counts_and_spare_rows():
    def start(height):
        return import_nnx().Embed(height, 2, rngs=import_nnx().Rngs(0))

    vocabulary, keys = tfl.Vocabulary(2000, min_count=2), tfl.id_keys(np.arange(9000))
    state, embed = vocabulary.init(), start(2003)
    for batch in np.split(keys, 9):
        state = vocabulary.update(state, np.concatenate([batch] * 2))[2]
    state = vocabulary.update(state, once := tfl.id_keys(["once"]))[2]
    taller, grown, new = vocabulary.grow(state, embed, 2001, start)
    was, now = vocabulary.lookup(state, keys), taller.lookup(grown, keys)
    assert (was >= 0).sum() == 2000 and ((was >= 0) == (now >= 0)).all()
    assert (new(now[now >= 0]) == embed(was[was >= 0])).all() and new.num_embeddings == 2004
    assert (new.embedding[-3:] == embed.embedding[-3:]).all()
    assert taller.update(grown, once)[0] >= 0


def test_a_key_keeps_its_optimizer_state_and_its_age_as_the_vocabulary_grows():
    def start(height):
        return jnp.zeros((height, 2)), ADAM.init(jnp.zeros((height, 2)))

    small, keys = tfl.Vocabulary(40), tfl.id_keys(["a", "b", "c"])
    words, (table, (moments, rest)) = small.init(), start(40)
    for key in keys:
        words = small.update(words, key[None])[2]
    moments = moments._replace(count=jnp.int32(7), mu=normal(0, 40, 2), nu=normal(1, 40, 2))
    large, grown, (_, (new, _)) = small.grow(words, (table, (moments, rest)), 100, start)
    was, now = small.lookup(words, keys), large.lookup(grown, keys)
    assert_close((new.mu[now], new.nu[now]), (moments.mu[was], moments.nu[was]), 0, 0)
    assert new.count == 7 and grown.table.last_seen[now].tolist() == [1, 2, 3]


@pytest.mark.parametrize("axis", [AxisType.Explicit, AxisType.Auto])
def test_a_split_table_stays_split_as_it_grows(axis):
    mesh, keys = jax.make_mesh((2,), ("x",), (axis,)), tfl.id_keys(["a", "b"])
    small, table = tfl.Vocabulary(40), jax.device_put(normal(0, 40, 2), NamedSharding(mesh, P("x")))
    was, _, state = small.update(small.init(), jax.device_put(keys, NamedSharding(mesh, P())))
    large, state, new = small.grow(state, table, 100, lambda n: jnp.zeros((n, 2)))
    assert new.sharding.is_equivalent_to(table.sharding, 2)
    assert_close(np.asarray(new)[large.lookup(state, keys)], np.asarray(table)[was], 0, 0)


def init(tx, height):
    params = {"table": jnp.full((height, 2), 0.5), "other": jnp.ones((ROWS, 2))}
    return params, tx.init(params)


def loss(params, ids):
    rows = tfl.embedding_lookup(params["table"], ids, padding_id=-1)
    return jnp.sin(rows * params["other"][jnp.array([0])]).sum()


ROWS = 24
ADAM, ADAGRAD = optax.adam(0.1), tfl.optimizers.sparse_adagrad(0.1, rowwise=True)
STEPS = {
    "tfl.grad": (ADAGRAD, make_step(tfl.value_and_grad, ADAGRAD, loss)),
    "lazy=True": (ADAM, tfl.row_sparse(make_step(jax.value_and_grad, ADAM, loss), lazy=True)),
}


def whole_step(vocabulary, tx, step, words, trained, keys):
    ids, fresh, words = vocabulary.update(words, keys)
    trained = tfl.reset_rows(trained, fresh, partial(init, tx))
    return words, step(*trained, ids)[:2]


@pytest.mark.parametrize("route", STEPS)
@pytest.mark.parametrize("count", [1, 4096])
def test_a_whole_step_costs_its_keys(route, count):
    vocabulary = tfl.Vocabulary(10**7, min_count=2)
    state = jax.eval_shape(lambda: (vocabulary.init(), init(STEPS[route][0], 10**7)))
    step = partial(whole_step, vocabulary, *STEPS[route])
    assert temporaries(step, *state, tfl.id_keys(np.arange(count)), donate=(0, 1)) < 4 * MIB


@pytest.mark.parametrize(
    "tx", [ADAGRAD, ADAM, optax.contrib.schedule_free_sgd(0.1), optax.MultiSteps(ADAM, 2)]
)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(tfl.row_sparse(f, lazy=True))])
def test_nothing_of_a_rows_last_key_is_left(tx, wrap):
    start = init(tx, ROWS)
    used = jax.tree.map(lambda x: np.asarray(x) + np.asarray(3, x.dtype), start)
    rows = np.resize([7, -1, 23, 7], ROWS)  # as many as the table has
    result = wrap(lambda tree: tfl.reset_rows(tree, rows, partial(init, tx)))(used)
    leaves = zip(jax.tree.leaves_with_path(used), jax.tree.leaves(start), strict=True)
    for (path, x), first in leaves:
        if "table" in jax.tree_util.keystr(path):
            x[[7, 23]] = np.asarray(first)[[7, 23]]
    assert_close(result, used, 0, 0)


def test_a_lazy_step_around_it_keeps_a_reset_that_it_does_not_look_up():
    def step(params, state, ids):
        params, state = tfl.reset_rows((params, state), jnp.array([5]), partial(init, ADAM))
        return make_step(jax.value_and_grad, ADAM, loss)(params, state, ids)

    params, state = jax.tree.map(lambda x: x + 3, init(ADAM, ROWS))
    params, state, _ = jax.jit(tfl.row_sparse(step, lazy=True))(params, state, jnp.array([1, 2]))
    assert params["table"][5].tolist() == [0.5, 0.5] and not state[0].mu["table"][5].any()


def test_mapped_over_features_it_still_costs_its_keys():
    def admit(words, table, keys):
        _, fresh, words = vocabulary.update(words, keys)
        return words, tfl.reset_rows(table, fresh, lambda n: jnp.ones((n, 2)))

    vocabulary, keys = tfl.Vocabulary(10**6), tfl.id_keys(np.arange(300).reshape(3, 100))
    state = jax.eval_shape(jax.vmap(lambda _: (vocabulary.init(), jnp.ones((10**6, 2)))), keys)
    assert temporaries(jax.vmap(admit), *state, keys, donate=(0, 1)) < MIB


def test_explain_finds_no_dense_work_in_a_whole_step():
    vocabulary = tfl.Vocabulary(10**5)
    step, keys = (
        partial(whole_step, vocabulary, ADAGRAD, STEPS["tfl.grad"][1]),
        tfl.id_keys([1, 2, 3]),
    )
    report = tfl.explain(step, vocabulary.init(), init(ADAGRAD, 10**5), keys)
    assert report.tables[-1].path.endswith("['table']") and all(x.sparse for x in report.tables)


@pytest.mark.parametrize("resets_first", [True, False])
def test_a_reset_inside_a_lazy_step_trains_as_one_outside_does(resets_first):
    def both(learn, trained, ids):
        reset = partial(tfl.reset_rows, rows=jnp.array([5, 2, -1]), init=partial(init, tx))
        return learn(*reset(trained), ids)[:2] if resets_first else reset(learn(*trained, ids)[:2])

    tx, ids = optax.adamw(0.1, weight_decay=0.5), jnp.array([1, 2])
    step, trained = (
        make_step(jax.value_and_grad, tx, loss),
        jax.tree.map(lambda x: x + 3, init(tx, ROWS)),
    )
    inside = jax.jit(tfl.row_sparse(partial(both, step), lazy=True))(trained, ids)
    assert_close(inside, both(tfl.row_sparse(step, lazy=True), trained, ids))


def test_a_split_batch_and_table_give_one_devices_result():
    def trained(table, keys):
        params = init(ADAGRAD, ROWS)[0] | {"table": table}
        return step(vocabulary.init(), (params, ADAGRAD.init(params)), keys)

    vocabulary, mesh = (
        tfl.Vocabulary(ROWS),
        jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2]),
    )
    step = jax.jit(partial(whole_step, vocabulary, *STEPS["tfl.grad"]))
    whole = normal(0, ROWS, 2), tfl.id_keys([["a", "b"], ["a", None]])
    assert_close(trained(*jax.device_put(whole, NamedSharding(mesh, P("i")))), trained(*whole))


def test_each_device_may_have_a_vocabulary_of_its_own():
    def admit(keys):
        ids, fresh, _ = vocabulary.update(vocabulary.init(), keys)
        key = jax.random.key(keys[0, 0])
        return ids, tfl.reset_rows(
            jnp.zeros(100), fresh, lambda n: jnp.arange(n) + jax.random.normal(key, (n,))
        )

    vocabulary, mesh = tfl.Vocabulary(100, min_count=2), jax.make_mesh((2,), ("i",))
    keys = tfl.id_keys(["a", "b", "a", "b", "b", None])
    each = jax.jit(jax.shard_map(admit, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    expected = map(np.concatenate, zip(*map(admit, np.split(keys, 2)), strict=True))
    assert_close(each(jax.device_put(keys, NamedSharding(mesh, P("i")))), tuple(expected))


def test_it_maps_exports_and_takes_an_empty_batch():
    vocabulary, keys = tfl.Vocabulary(40), tfl.id_keys([["a", "b"], ["c", "a"]])
    ids, _, states = jax.vmap(partial(vocabulary.update, vocabulary.init()))(keys)
    expected, _, state = vocabulary.update(vocabulary.init(), keys[1])
    assert_close(jax.tree.map(lambda x: x[1], (ids, states)), (expected, state))
    assert_close(vocabulary.update(state, keys[0, :0])[2].table, state.table)
    any_keys = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), jnp.uint32)
    exported = jax.export.export(jax.jit(partial(vocabulary.lookup, state)))(any_keys)
    assert exported.call(keys[0]).tolist() == [expected[1], -1]


def test_misuse_is_explained(tmp_path):
    small, large, keys = tfl.Vocabulary(40), tfl.Vocabulary(41), tfl.id_keys(["a"])
    table, state = jnp.ones((4, 2)), small.init()
    tfl.save_checkpoint(tmp_path, 0, state)
    for call, message in [
        (lambda: tfl.restore_checkpoint(tmp_path, large.init(), partial=True), "keys"),
        (lambda: large.lookup(state, keys), "that made it"),
        (lambda: tfl.Vocabulary(40, min_count=2).update(state, keys), "_replace"),
        (lambda: small.update(keys, state), "from init or update"),
        (lambda: small.update(state, ["a"]), "id_keys"),
        (lambda: small.grow(state, labels(40), 40, labels), "more than"),
        (lambda: small.grow(state, labels(39), 50, labels), "fewer than"),
        (lambda: small.grow(state, jnp.ones(40), 50, lambda n: jnp.ones(45)[:n]), "45 rows"),
        (lambda: jax.jit(lambda x: small.grow(x, labels(40), 50, labels))(state), "outside jit"),
        (lambda: tfl.Vocabulary(0), "rows"),
        (lambda: tfl.Vocabulary(1, min_count=0), "min_count"),
        (lambda: tfl.reset_rows(table, [0], lambda n: table), "one table"),
        (lambda: tfl.reset_rows([table, table[1:]], [0], lambda n: [jnp.ones((n, 2))] * 2), "one"),
        (lambda: tfl.reset_rows([table] * 2, [0], lambda n: jnp.ones((n, 2))), "2 leaves"),
        (lambda: tfl.reset_rows(table.T, [0], lambda n: jnp.ones((2, n + 3))), "first axis"),
        (lambda: tfl.reset_rows([table, tfl.Optimizer(ADAM)], [0], None), "assign the results"),
        (lambda: tfl.reset_rows(table, [4], lambda n: jnp.ones((n, 2))), "outside"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
