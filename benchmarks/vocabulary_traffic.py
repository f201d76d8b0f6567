"""What a split vocabulary exchanges: `python -m benchmarks.vocabulary_traffic`."""

from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding

import tensorflow_lite_py as tfl
from benchmarks.traffic import collectives, mesh_of

TX = tfl.optimizers.sparse_adagrad(0.1)


def start(rows: int, key: jax.Array) -> Any:
    table = jax.random.normal(key, (rows, 64))
    return table, TX.init(table)


def lookup(vocabulary: tfl.Vocabulary, words: Any, trained: Any, keys: jax.Array, _: Any) -> Any:
    return words, trained, vocabulary.lookup(words, keys)


def admit(vocabulary: tfl.Vocabulary, words: Any, trained: Any, keys: jax.Array, key: Any) -> Any:
    ids, fresh, words = vocabulary.update(words, keys)
    return words, tfl.reset_rows(trained, fresh, partial(start, key=key)), ids


def train(*arguments: Any) -> Any:
    words, (table, state), ids = admit(*arguments)
    gradient = tfl.grad(lambda x: jnp.cos(tfl.embedding_lookup(x, ids, padding_id=-1)).sum())(table)
    updates, state = TX.update(gradient, state)
    return words, (table + updates, state), ids


def compiled(step: Any, vocabulary: tfl.Vocabulary, mesh: Mesh, batch: int = 4096) -> Any:
    """With `batch` keys for each device."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        spec = [mesh.axis_names if size > 2 else None for size in x.shape[:2]]
        spec = spec[:1] if spec and spec[0] else spec
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, jax.P(*spec)))

    def arguments() -> Any:
        key, keys = jax.random.key(0), jnp.zeros((batch * mesh.size, 2), jnp.uint32)
        return vocabulary.init(), start(vocabulary.rows, key), keys, key

    jitted = jax.jit(partial(step, vocabulary), donate_argnums=(0, 1))
    return jitted.lower(*jax.tree.map(placed, jax.eval_shape(arguments))).compile()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    steps = (lookup, 1), (admit, 1), (admit, 2), (train, 2)
    for (step, count), kind, devices in product(steps, (AxisType.Explicit, AxisType.Auto), (4, 64)):
        program = compiled(step, tfl.Vocabulary(10**8, min_count=count), mesh_of(devices, kind))
        sizes, memory = collectives(program), program.memory_analysis()
        print(
            f"{step.__name__}, min_count={count}, {devices} devices, {kind.name}. MiB on each: "
            f"{sum(sizes) / 2**20:.2f} in all {len(sizes)} collectives, "
            f"{memory.temp_size_in_bytes / 2**20:.1f} temporary"
        )
