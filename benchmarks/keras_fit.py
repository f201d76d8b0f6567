"""The main step under Keras's `fit`, one batch at a time.

A process has one Keras backend, so each contender is a process.
"""

import sys
from contextlib import AbstractContextManager

import numpy as np

from benchmarks.harness import Contender, in_processes, report
from benchmarks.work import Work


def contender(
    backend: str, optimizer: str, wrap: bool = False
) -> AbstractContextManager[Contender]:
    return in_processes(
        [[__name__, optimizer, "wrapped" if wrap else "plain"]], KERAS_BACKEND=backend
    )


def fit(optimizer: str, how: str) -> None:
    import keras

    import tensorflow_lite_py as tfl

    class InTurns(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
            report(logs["loss"])
            self.model.stop_training = not sys.stdin.readline()

    work, ids = Work(), keras.Input((3,), dtype="int32")
    users, items = (keras.layers.Embedding(table.rows, table.width) for table in work.tables)
    user, pair = users(ids[:, 0]), items(ids[:, 1:])
    model = keras.Model(ids, keras.ops.sum(user * (pair[:, 1] - pair[:, 0]), 1))
    model.set_weights(work.initial_tables())
    model.compile(optimizer, lambda _, scores: keras.ops.softplus(scores))
    if how == "wrapped":
        model.train_step = tfl.row_sparse(model.train_step, lazy=True, strict=True)

    examples = np.hstack([np.concatenate(work.ids(call)) for call in range(256)]).T
    options = {"shuffle": False, "verbose": 0, "callbacks": [InTurns()]}
    sys.stdin.readline()
    model.fit(examples, np.zeros(len(examples), np.float32), work.batch, epochs=1000, **options)


if __name__ == "__main__":
    fit(*sys.argv[1:])
