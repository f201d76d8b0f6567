"""Steps that change their arguments in place."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close

IDS = jnp.array([[1, 7, 7], [4, 10, 1]])


class Model(nnx.Module):
    def __init__(self, rows):
        rngs = nnx.Rngs(0)
        self.first = self.second = nnx.Embed(rows, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, ids):
        return self.dropout(self.norm(self.first(ids[0]) + jnp.sin(self.second(ids[1]))))


def training(rows, tx=None):
    model = Model(rows)
    optimizer = nnx.Optimizer(model, tx or optax.adagrad(0.1), wrt=nnx.Param)
    return model, optimizer, nnx.metrics.Average()


def step(model, optimizer, average, ids):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.cos(model(ids) + 1).sum())(model)
    optimizer.update(model, gradients)
    average.update(values=loss)
    return loss


@pytest.mark.parametrize("compiler", [nnx.jit, lambda f: f])
def test_the_usual_nnx_step_changes_what_the_plain_one_does(compiler):
    plain, wrapped = training(200), training(200)
    steps = nnx.jit(step), compiler(tfl.row_sparse(step, strict=True))
    for _ in range(2):
        assert_close(steps[1](*wrapped, ids=IDS), steps[0](*plain, ids=IDS), 1e-4)
    assert_close(nnx.state(wrapped), nnx.state(plain), 1e-3, 1e-4)
    assert wrapped[1].step[...] == 2 and wrapped[0].first is wrapped[0].second


def test_it_costs_its_rows():
    jitted = nnx.jit(tfl.row_sparse(step), donate_argnums=(0, 1, 2))
    compiled = jitted.lower(*training(10**6), IDS).lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MIB


def test_explain_sees_the_changes_and_makes_none():
    arguments = training(200, optax.adam(0.1))
    (table,) = tfl.explain(step, *arguments, IDS).tables
    assert "embedding" in table.path and "scale_by_adam" in table.source
    assert arguments[1].step[...] == 0


@pytest.mark.parametrize(
    "change", [lambda model: model.eval(), lambda model: model.sow(nnx.Intermediate, "x", IDS + 1)]
)
def test_a_change_that_cannot_be_carried_back_is_refused(change):
    arguments = training(200)
    with pytest.raises(ValueError, match="sets no other attribute"):
        tfl.row_sparse(lambda *a: (step(*a), change(a[0]))[0])(*arguments, IDS)
    assert arguments[1].step[...] == 0


def test_an_attribute_alone_is_refused_too_unless_the_model_is_returned():
    model = Model(200)
    with pytest.raises(ValueError, match="sets no other attribute"):
        tfl.row_sparse(lambda model: (model.eval(), model(IDS))[1])(model)
    assert tfl.row_sparse(lambda model: (model.eval(), model)[1])(model).dropout.deterministic


def test_what_is_sown_and_popped_is_no_change():
    def step(model):
        model.sow(nnx.Intermediate, "rows", model.first(IDS))
        return nnx.pop(model, nnx.Intermediate)["rows"].get_value()[0]

    model = Model(200)
    assert_close(tfl.row_sparse(step)(model), model.first(IDS))


def test_a_change_to_any_other_object_is_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Holder:
        table: jax.Array

    def step(holder):
        holder.table += 1

    with pytest.raises(ValueError, match="changed its Holder argument in place"):
        tfl.row_sparse(step)(Holder(jnp.ones(3)))


def test_entries_that_are_rebound_are_carried_back():
    def step(params, counts, *, ids):
        params["t"] -= jax.grad(lambda t: t[ids].sum())(params["t"])
        counts[1]["steps"] += 1

    params, counts = {"t": jnp.ones(20)}, [None, {"steps": jnp.array(4)}]
    tfl.row_sparse(step)(params, counts, ids=jnp.array([1]))
    assert params["t"][:3].tolist() == [1, 0, 1] and counts[1]["steps"] == 5
