"""The real compiler's programs for an H100, made without one. `make h100` runs this."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import topologies

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.traffic import bytes_in, lowered
from benchmarks.work import BAGS, MIXED_TABLES, Work
from tests.recommender_step import make_step, pairwise_loss
from tests.support import MIB, struct

# The card's published figures, as XLA's GpuTargetConfigProto.
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  clock_rate_ghz: 1.98
  device_memory_size: 84929347584  cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 7 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
HEIGHT, WIDTH = 10**6, 64
BATCH = struct(3, 4096, dtype=jnp.int32)
ADAGRAD = tfl.optimizers.sparse_adagrad(0.1)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1))


def cards(count):
    jax.devices()  # loads the plugin
    shape = f"1x1x{count}"
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape).devices


@pytest.fixture(autouse=True)
def traced_as_beside_a_card(monkeypatch):
    """Which tables stay dense is settled while tracing, by the default device's prices."""
    card = tfl.kernels.backend_for("cuda")
    monkeypatch.setattr(tfl.kernels.backend_for(), "price_of_a_row", card.price_of_a_row)


@pytest.fixture(scope="module")
def compile_for_h100():
    card = jax.sharding.SingleDeviceSharding(*cards(1))

    def compile_(function, *arguments, donate=(0, 1), **options):
        placed = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), arguments
        )
        return jax.jit(function, donate_argnums=donate).lower(*placed).compile(options)

    return compile_


def table_copies(program):
    return re.findall(rf"\[{HEIGHT},{WIDTH}\]\S* (?:copy|convert|broadcast)\(", program.as_text())


def assert_in_place(program, mib):
    assert table_copies(program) == []
    assert program.memory_analysis().temp_size_in_bytes < mib * MIB
    scatters = re.findall(r"= b?f\d+\[.* scatter\(.*", program.as_text())
    assert scatters and all("unique_indices=true" in line for line in scatters)


def by_lookups(params, batch):
    user = tfl.embedding_lookup(params["users"], batch[0])
    liked, other = tfl.embedding_lookup(params["items"], batch[1:])
    return jax.nn.softplus((user * (other - liked)).sum(-1)).sum()


def by_bags(params, batch):
    user = tfl.embedding_bag(params["users"], batch[0, :, None] + jnp.arange(20), padding_id=0)
    return jax.nn.softplus((user * params["items"][batch[1]]).sum(-1)).sum()


STEPS = {
    "the main step": (tfl.value_and_grad, ADAGRAD, by_lookups),
    "table[ids]": (tfl.value_and_grad, ADAGRAD, pairwise_loss),
    "row_sparse": (jax.value_and_grad, CLIPPED, pairwise_loss),
    "lazy Adam": (tfl.value_and_grad, tfl.optimizers.lazy(optax.adam(0.1)), by_lookups),
    "bags": (tfl.value_and_grad, ADAGRAD, by_bags),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in STEPS), ("the main step", "bfloat16")]
)
def test_a_step_copies_no_table_and_no_two_threads_write_one_row(compile_for_h100, name, dtype):
    grad, tx, loss = STEPS[name]
    params = dict.fromkeys(["users", "items"], struct(HEIGHT, WIDTH, dtype=dtype))
    step = make_step(grad, tx, loss)
    step = tfl.row_sparse(step) if name == "row_sparse" else step
    program = compile_for_h100(step, params, jax.eval_shape(tx.init, params), BATCH)
    assert_in_place(program, mib=48 if name == "bags" else 16)


def test_admission_and_resets_copy_no_table(compile_for_h100):
    def start(rows):
        table = jax.random.normal(jax.random.key(0), (rows, WIDTH))
        return table, ADAGRAD.init(table)

    def admit(words, trained, keys):
        ids, fresh, words = vocabulary.update(words, keys)
        return words, tfl.reset_rows(trained, fresh, start), ids

    vocabulary = tfl.Vocabulary(HEIGHT, min_count=2)
    state = jax.eval_shape(lambda: (vocabulary.init(), start(HEIGHT)))
    assert_in_place(compile_for_h100(admit, *state, struct(4096, 2, dtype=jnp.uint32)), mib=3)


def kernels_of(program):
    """For each kernel that a call launches, the bytes of its results; none for a write in place."""
    entry = program.as_text().partition("\nENTRY")[2]
    return [
        0 if "scatter" in name else bytes_in(results)
        for name, results, op in re.findall(r"%(\S+) = (.*?) ([a-z-]+)\(", entry)
        if op not in ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
    ]


@pytest.mark.parametrize(
    ("work", "tx", "kernels", "mib"),
    [
        pytest.param(Work(), optax.adagrad(0.1), 20, 8, id="the main step"),
        pytest.param(Work(), optax.adam(0.1), 27, 17, id="lazy Adam"),
        pytest.param(Work(BAGS), optax.adagrad(0.1), 29, 35, id="bags"),
        pytest.param(Work(MIXED_TABLES, mlp=True), optax.adagrad(0.1), 93, 78, id="26 tables"),
    ],
)
def test_a_step_is_two_sorts_and_few_kernels(compile_for_h100, request, work, tx, kernels, mib):
    step = jax_steps.make_step(work, jax.value_and_grad, tx)
    step = tfl.row_sparse(step, lazy="lazy" in request.node.name)
    params = [struct(x.rows, x.width) for x in work.tables], work.initial_mlp()
    program = compile_for_h100(step, params, jax.eval_shape(tx.init, params), work.ids(0))
    assert len(re.findall(r" sort\(|DeviceRadixSort", program.as_text())) == 2
    assert len(kernels_of(program)) <= kernels
    assert sum(kernels_of(program)) <= mib * MIB


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
@pytest.mark.parametrize("name", ["the main step", "table[ids]", "lazy Adam", "jagged bags"])
def test_a_step_on_eight_cards_exchanges_rows_and_copies_no_shard(name, axis_type):
    mesh = jax.sharding.Mesh(cards(8), ("i",), (jax.sharding.AxisType[axis_type],))
    program = lowered(name, 8 * HEIGHT, mesh, batch=8).compile()
    assert_in_place(program, mib=1)
    assert "all-to-all" in program.as_text()


@pytest.mark.parametrize("analyses_regions", [False, True])
def test_a_cond_copies_the_state_unless_xla_is_told_to_look_into_it(
    compile_for_h100, analyses_regions
):
    params = dict.fromkeys(["users", "items"], struct(HEIGHT, WIDTH))
    tx = optax.apply_if_finite(ADAGRAD, 1)
    arguments = make_step(tfl.value_and_grad, tx), params, jax.eval_shape(tx.init, params), BATCH
    program = compile_for_h100(
        *arguments, xla_gpu_copy_insertion_use_region_analysis=analyses_regions
    )
    assert bool(table_copies(program)) != analyses_regions


def test_a_copy_would_be_noticed(compile_for_h100):
    params = dict.fromkeys(["users", "items"], struct(HEIGHT, WIDTH))
    arguments = params, jax.eval_shape(ADAGRAD.init, params), struct(3, 8, dtype=jnp.int32)
    step = make_step(tfl.value_and_grad, ADAGRAD)
    assert table_copies(compile_for_h100(step, *arguments, donate=()))


@pytest.mark.parametrize("pool", [tfl.fractional_avg_pool, tfl.fractional_max_pool])
def test_pooling_needs_little_more_than_its_input(compile_for_h100, pool):
    def loss(images):
        return jnp.square(pool(images, 1.44, key=jax.random.key(0)).output).sum()

    program = compile_for_h100(jax.grad(loss), struct(16, 64, 64, 64), donate=())
    assert program.memory_analysis().temp_size_in_bytes < 3 * 16 * MIB


def test_a_compiled_eager_step_copies_no_table(compile_for_h100):
    tables = {name: tfl.Variable(jnp.zeros((HEIGHT, WIDTH))) for name in ("users", "items")}
    optimizer = tfl.Optimizer(ADAGRAD)

    @tfl.function
    def step(batch):
        with tfl.GradientTape() as tape:
            loss = pairwise_loss(tables, batch)
        variables = list(tables.values())
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    # A Variable lives on a real device, so the function that `step` would call is taken out.
    compiled, _ = step._compiled_for((jnp.zeros(BATCH.shape, jnp.int32),), {})
    arguments, _ = step.lower(jnp.zeros(BATCH.shape, jnp.int32)).args_info
    assert_in_place(compile_for_h100(compiled._jitted[False], *arguments, donate=0), mib=16)
