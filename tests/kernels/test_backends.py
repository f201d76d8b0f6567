"""A back end is one class and one line in a table."""

import jax
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.kernels.backends import BACKENDS
from tests.kernels.small_backend import PROGRAMS, RowByRow
from tests.recommender_step import make_step, random_tables, triples
from tests.support import assert_close

ADAGRAD, PARAMS = optax.adagrad(0.1), random_tables(5000)
ARGUMENTS = PARAMS, ADAGRAD.init(PARAMS), triples(1, 100, 50)[0]
PLAIN_STEP = make_step(jax.value_and_grad, ADAGRAD)


def test_the_main_step_runs_on_a_new_back_end(monkeypatch):
    monkeypatch.setitem(BACKENDS, jax.export.default_export_platform(), RowByRow)
    step = jax.jit(tfl.row_sparse(PLAIN_STEP, strict=True))
    program = step.lower(*ARGUMENTS)
    assert "tfl_launch" not in program.as_text() and "stablehlo.while" in program.as_text()
    assert [(x.height, len(x.written)) for x in PROGRAMS] == [(5000, 2)] * 2
    assert_close(program.compile()(*ARGUMENTS), PLAIN_STEP(*ARGUMENTS))
    assert tfl.explain(step, *ARGUMENTS).kernels == "row by row"


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_an_accelerators_step_on_a_mesh(as_accelerator, axis_type):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "i", (jax.sharding.AxisType[axis_type],))
    params = jax.tree.map(lambda x: tfl.distribute.shard_table(x, mesh), PARAMS)
    batch = jax.device_put(ARGUMENTS[2], jax.NamedSharding(mesh, jax.P(None, "i")))

    def loss(params, batch):
        user = tfl.embedding_lookup(params["users"], batch[0])
        liked, other = (tfl.embedding_lookup(params["items"], batch[i]) for i in (1, 2))
        return jax.nn.softplus((user * (other - liked)).sum(-1)).sum()

    step = make_step(tfl.value_and_grad, tfl.optimizers.sparse(ADAGRAD), loss)
    assert_close(jax.jit(step)(params, ADAGRAD.init(params), batch), PLAIN_STEP(*ARGUMENTS))
