from tests.distribute.two_processes import run_in_two_processes

PROGRAM = """
import numpy as np, pytest, tensorflow_lite_py as tfl

mesh = jax.make_mesh((2,), ("i",))
table = tfl.distribute.shard_table(np.ones(4, np.float32), mesh)
calls = tfl.distribute.MirroredStrategy, lambda: tfl.embedding_lookup(table, np.array([3]))
jax.config.update("jax_compilation_cache_dir", "cache")
for call in calls:
    with pytest.raises(RuntimeError, match="JAX_ENABLE_COMPILATION_CACHE=false"):
        call()
assert tfl.embedding_lookup(np.ones(4, np.float32), np.array([3])) == 1  # it needs no other process
jax.config.update("jax_enable_compilation_cache", False)
for call in calls:
    jax.block_until_ready(call())
"""


def test_cpu_processes_refuse_the_persistent_cache(tmp_path):
    run_in_two_processes(PROGRAM, tmp_path, 1)
