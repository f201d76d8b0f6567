"""A split vocabulary and its table, compiled for eight H100s."""

import re

import jax
import pytest

import tensorflow_lite_py as tfl
from benchmarks.vocabulary_traffic import compiled, train
from tests.h100.test_compiled_for_h100 import cards
from tests.support import MIB

SHARD = 1_000_010  # so that buckets straddle the cards


@pytest.mark.parametrize(("axis_type", "min_count"), [("Explicit", 2), ("Auto", 1)])
def test_a_step_from_raw_ids_copies_no_shard(axis_type, min_count):
    mesh = jax.sharding.Mesh(cards(8), ("i",), (jax.sharding.AxisType[axis_type],))
    program = compiled(train, tfl.Vocabulary(8 * SHARD, min_count=min_count), mesh, batch=8)
    assert not re.findall(rf"[\[,]{SHARD}[,\]]\S* copy\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < MIB  # a shard's stamps take 4
    assert "all-to-all" in program.as_text()
