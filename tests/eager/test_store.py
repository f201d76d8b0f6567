from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tensorflow_lite_py import Reuse, get_variable, variable_scope


@pytest.fixture
def store():
    with tfl.VariableStore() as store:
        yield store


def test_scopes_join_names_and_pass_down_defaults(store):
    with variable_scope("a", initializer=initializers.constant(3), regularizer=jnp.sum):
        with variable_scope("b"):
            inherited = get_variable("v", shape=[2], collections=["mine"])
            get_variable("own", initializer=[5.0], regularizer=lambda _: None, trainable=False)
        get_variable("count", dtype=jnp.int32, shape=(), initializer=0, regularizer=jnp.negative)
    state = {name: value.tolist() for name, value in store.state().items()}
    assert state == {"a/b/v": [3, 3], "a/b/own": [5], "a/count": 0}
    assert (inherited.name, inherited.dtype) == ("a/b/v", jnp.float32)
    for members in store.trainable_variables, store.collection("mine"):
        assert [v.name for v in members] == ["a/b/v"]
    inherited.assign([1.0, 1.5])
    with tfl.GradientTape() as tape:
        losses = store.regularization_losses()
    assert (losses, tape.gradient(losses[0], inherited).tolist()) == ([2.5, 0], [1, 1])


def test_reuse_modes(store):
    with variable_scope("s", reuse=Reuse.CREATE_NEW_ONLY), variable_scope("t"):
        v = get_variable("v", shape=(2,))
        with pytest.raises(ValueError, match="'s/t/v' already exists"):
            get_variable("v", shape=(2,))
        assert get_variable("v", reuse=Reuse.REUSE_OR_CREATE_NEW) is v
    with variable_scope("s/t", reuse=Reuse.REUSE_EXISTING_ONLY):
        assert get_variable("v", shape=(2,), dtype=jnp.float32) is v
        with pytest.raises(ValueError, match="'s/t/w' does not exist"):
            get_variable("w", shape=(2,))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("old", {"shape": (3,)}, ValueError, r"'s/old' has shape \(2,\)"),
        ("old", {"dtype": jnp.int32}, ValueError, "'s/old' has dtype float32"),
        ("new", {}, ValueError, "'s/new' does not exist yet, so it needs a shape"),
        ("new", {"shape": (None, 2)}, TypeError, "'s/new' must be integers"),
        ("new", {"shape": (-1,)}, ValueError, "'s/new' must hold no negative"),
        ("new", {"shape": (2,), "initializer": [1.0]}, ValueError, "'s/new' has shape"),
        ("new", {"reuse": True}, TypeError, "'s/new' must be a tfl.Reuse"),
        (
            "new",
            {"shape": (), "caching_device": "/cpu:0"},
            TypeError,
            "'s/new' must be a jax.Device",
        ),
        ("new", {"shape": (), "regularizer": 0.1}, TypeError, "'s/new' must be callable"),
        (
            "new",
            {
                "shape": (),
                "regularizer": jnp.sum,
                "getter": lambda name, underlying_getter, **_: underlying_getter(name).value,
            },
            TypeError,
            "'s/new' must return a Variable",
        ),
    ],
)
def test_errors_give_the_full_name_and_add_nothing(store, name, options, error, message):
    with variable_scope("s"):
        get_variable("old", shape=(2,))
        with pytest.raises(error, match=message):
            get_variable(name, **options)
    assert (list(store.variables), store.regularization_losses()) == (["s/old"], [])


def test_stores_and_scopes_belong_to_their_thread(store):
    with variable_scope("s"), ThreadPoolExecutor(1) as pool:
        error = pool.submit(get_variable, "v", shape=()).exception()
    assert "get_variable('v') needs a store" in str(error)


def test_getters_stack_innermost_first_and_run_only_on_creation(store):
    calls = []

    class Widening(tfl.VariableGetter):
        def __init__(self, label):
            self.label = label

        def __call__(self, name, *, shape, underlying_getter, **options):
            calls.append((self.label, name, shape))
            assert set(options) == {
                *("dtype", "initializer", "regularizer", "trainable"),
                *("reuse", "collections", "caching_device"),
            }
            return underlying_getter(name, shape=(shape[0] + 1,), **options)

    with (
        variable_scope("a", getter=Widening("outer")),
        variable_scope("b", getter=Widening("inner")),
    ):
        v = get_variable("v", shape=(1,), getter=Widening("own"))
        assert get_variable("v") is v
    assert calls == [("own", "a/b/v", (1,)), ("inner", "a/b/v", (2,)), ("outer", "a/b/v", (3,))]
    assert v.shape == (4,)
    with pytest.raises(TypeError, match="abstract"):
        tfl.VariableGetter()


def test_a_getter_may_tie_or_supply_variables(store):
    def tied(name, *, underlying_getter, **options):
        return underlying_getter("shared", **options)

    a, b = (get_variable(name, shape=(), getter=tied) for name in "ab")
    own = get_variable("own", getter=lambda *_, **__: tfl.Variable(1.0))
    assert a is b is get_variable("a") and own is get_variable("own")
    assert list(store.variables) == ["shared", "own"]


def test_initial_values_depend_only_on_the_seed_and_the_name():
    def values(seed, names):
        with tfl.VariableStore(seed):
            return {name: get_variable(name, shape=(20, 30)).numpy() for name in names}

    first, reordered, reseeded = values(0, "ab"), values(0, "ba"), values(1, "a")
    np.testing.assert_array_equal(first["a"], reordered["a"])
    assert (first["a"] != first["b"]).all() and (first["a"] != reseeded["a"]).all()
    assert 0.95 < np.abs(first["a"]).max() / np.sqrt(6 / 50) <= 1


def test_caching_device_is_where_the_value_stays(store):
    devices = jax.devices("cpu")
    rows = NamedSharding(Mesh(devices[:4], "x"), P("x"))
    by_name = {"split": rows, "single": devices[2]}.get
    split, single = (
        get_variable(n, shape=(8, 2), caching_device=by_name) for n in ("split", "single")
    )
    with tfl.VariableStore():
        np.testing.assert_array_equal(split, get_variable("split", shape=(8, 2)))
    store.load({"split": np.ones((8, 2), np.float32), "single": jnp.ones((8, 2))})
    tfl.function(lambda: split.assign(jnp.zeros((8, 2))))()
    assert split.value.sharding.is_equivalent_to(rows, 2)
    assert single.value.devices() == {devices[2]}


def test_load_is_all_or_nothing(store):
    get_variable("a", initializer=1.0), get_variable("b", initializer=2.0)
    with pytest.raises(ValueError, match=r"lacks \['b'\], and the store lacks \['c'\]"):
        store.load({"a": 0.0, "c": 0.0})
    with pytest.raises(ValueError, match="Variable 'b' has shape"):
        store.load({"a": 0.0, "b": [0.0]})
    assert store.state() == {"a": 1, "b": 2}


def test_streaming_metrics_join_their_collections(store):
    with variable_scope("eval"):
        first, second = (tfl.StreamingMetric(tfl.metrics.GroupedPrecision()) for _ in range(2))
    apart = tfl.StreamingMetric(tfl.metrics.GroupedRecall(), resets_collections="by_hand")
    assert (first.name, second.name) == ("eval/grouped_precision", "eval/grouped_precision_1")
    assert len(store.collection("metric_variables")) == len(store.variables) == 6
    assert store.trainable_variables == []

    @tfl.function
    def update_all(predictions, targets):
        for update in store.collection("metric_updates"):
            update(predictions, targets)

    update_all(jnp.array([[1, 2]]), jnp.array([[1]]))
    first.update([[1, 2]], [[1, 2]], weights=3.0)
    assert [value() for value in store.collection("metric_values")] == [7 / 8, 1 / 2, 1]
    for reset in store.collection("metric_resets"):
        reset()
    assert (first.result(), second.result(), apart.result()) == (0, 0, 1)


def test_any_functional_metric_streams_and_a_bad_batch_counts_nothing():
    class Largest:
        init = staticmethod(lambda: -jnp.inf)
        update = staticmethod(jnp.maximum)
        compute = staticmethod(lambda state: state)

    metric = tfl.StreamingMetric(Largest())
    metric.update(3.0), metric.update(2.0)
    with pytest.raises(ValueError, match="shape"):
        metric.update(jnp.array([9.0, 9.0]))
    assert metric.result() == 3
    with pytest.raises(TypeError, match="init, update and compute"):
        tfl.StreamingMetric(tfl.metrics.GroupedPrecision)


@pytest.mark.parametrize(
    ("initializer", "dtype"),
    [
        (jnp.array([1.7]), jnp.int32),
        (np.array([2**32 + 1]), None),
        (300, jnp.int8),
        (2, bool),
        (1j, jnp.float32),
        (lambda key, shape, dtype: jnp.full(shape, 0.5), jnp.int32),
    ],
)
def test_an_initializer_is_not_truncated(initializer, dtype):
    shape = (1,) if callable(initializer) else None
    with tfl.VariableStore() as store, pytest.raises(TypeError, match=r"'v' is .* cannot hold"):
        tfl.get_variable("v", initializer=initializer, dtype=dtype, shape=shape)
    with store:
        assert tfl.get_variable("v", initializer=2.0, dtype=jnp.int32) == 2


def test_a_getter_that_fails_leaves_no_metric_behind():
    def getter(name, **options):
        tfl.StreamingMetric(tfl.metrics.GroupedRecall())
        raise KeyError(name)

    with tfl.VariableStore():
        with pytest.raises(KeyError):
            tfl.get_variable("w", shape=(), getter=getter)
        assert tfl.StreamingMetric(tfl.metrics.GroupedRecall()).name == "grouped_recall"


def test_a_getter_called_alone_makes_the_variable():
    class Frozen(tfl.VariableGetter):
        def __call__(self, name, *, underlying_getter, **options):
            return underlying_getter(name, **options | {"trainable": False})

    alone = Frozen()("v", initializer=[2.0])
    assert (alone.name, alone.tolist(), alone.trainable) == ("v", [2], False)
    with tfl.VariableStore() as store:
        assert Frozen()("w", shape=[3]) is get_variable("w")
    assert list(store.state()) == ["w"]
    with pytest.raises(TypeError, match="Reuse"):
        Frozen()("w", shape=[3], reuse=True)


def test_a_getter_that_needs_no_underlying_one_is_called_as_written(store):
    class Own(tfl.VariableGetter):
        def __call__(self, name, *, scale, **options):
            return tfl.Variable(scale, name=name)

    assert [Own()("v", scale=x).item() for x in (1.0, 2.0)] == [1, 2]


def test_calling_a_metric_updates_it_and_its_collections_are_read_back(store):
    mean = tfl.StreamingMetric(tfl.metrics.Mean(), values_collections=["mine"])
    assert [mean([1.0, 2.0]), tfl.function(mean)(jnp.array([6.0])), mean.result()] == [1.5, 3, 3]
    assert (mean.values_collections, mean.resets_collections) == (("mine",), ("metric_resets",))
    assert store.collection(*mean.updates_collections) == [mean.update]
    assert store.collection(*mean.variables_collections)[0] is mean.variables[0]
