"""A training step described once, so that every contender does the same one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

LEARNING_RATE = 0.1
HIDDEN = 64


@dataclass(frozen=True)
class Table:
    rows: int
    width: int = 64
    lookups: int = 1  # rows that each example reads
    bag: bool = False  # they are summed into one


BAGS = Table(10**6, lookups=20, bag=True), Table(10**6, lookups=2)
MIXED_TABLES = tuple(
    Table(rows, 16, lookups, bag=True)
    for rows, lookups in zip(
        [10**6] * 4 + [10**5] * 6 + [10**4] * 6 + [1000] * 5 + [100] * 5,
        [20, 5, 1, 1, 10, 5, 3, 1, 1, 1, 5, 3, 2, 1, 1, 1, 3, 2, 1, 1, 1, 2, 1, 1, 1, 1],
        strict=True,
    )
)


@dataclass(frozen=True)
class Work:
    """Lookups, a loss, the backward pass and Adagrad.

    The loss is `Σ softplus(user · (other − liked))` on the three rows read, or with `mlp`,
    `Σ softplus(relu(rows @ hidden) @ output)` on all of them, side by side.
    """

    tables: tuple[Table, ...] = (Table(10**6), Table(10**6, lookups=2))
    batch: int = 4096
    zipf: bool = False
    mlp: bool = False
    dtype: str = "float32"  # of this library's tables; the loss is in float32

    def initial_tables(self) -> list[np.ndarray]:
        block = np.random.default_rng(0).normal(0, 0.05, 100_003).astype(np.float32)
        return [np.resize(block, (table.rows, table.width)) for table in self.tables]

    def initial_mlp(self) -> list[np.ndarray]:
        inputs = sum(t.width * (1 if t.bag else t.lookups) for t in self.tables)
        shapes = [(inputs, HIDDEN), (HIDDEN, 1)] if self.mlp else []
        return [np.random.default_rng(1).normal(0, 0.1, s).astype(np.float32) for s in shapes]

    def ids(self, call: int) -> list[np.ndarray]:
        """For each table, `[batch, lookups]` if it is a bag, and else `[lookups, batch]`."""
        return self._batches[call % len(self._batches)]

    @cached_property
    def _batches(self) -> list[list[np.ndarray]]:
        rng = np.random.default_rng(2)

        def draw(table: Table) -> np.ndarray:
            shape = (self.batch, table.lookups) if table.bag else (table.lookups, self.batch)
            if self.zipf:  # the prime scatters the popular rows over the table
                return (rng.zipf(1.1, shape) % table.rows * 7919 % table.rows).astype(np.int32)
            return rng.integers(0, table.rows, shape, np.int32)

        # Enough that a batch's rows have left the caches before it comes round again.
        count = max(8, 2**18 // self.batch)
        return [[draw(table) for table in self.tables] for _ in range(count)]
