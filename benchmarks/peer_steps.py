"""The step in TensorFlow, PyTorch and FBGEMM. Each builder gives None if its peer is skipped."""

from typing import Any

import jax

from benchmarks.harness import Contender, cpu_peer, peer
from benchmarks.work import LEARNING_RATE, Work


def tensorflow(work: Work) -> Contender | None:
    if (tf := cpu_peer("tensorflow")) is None:
        return None
    tables = [tf.Variable(table) for table in work.initial_tables()]
    mlp = [tf.Variable(weights) for weights in work.initial_mlp()]
    optimizer = tf.compat.v1.train.AdagradOptimizer(LEARNING_RATE)

    @tf.function
    def step(ids: list[Any]) -> Any:
        with tf.GradientTape() as tape:
            rows = []
            for spec, table, own in zip(work.tables, tables, ids, strict=True):
                if spec.bag:
                    options = {"combiner": "sum", "allow_fast_lookup": True}
                    rows.append(tf.nn.embedding_lookup_sparse(table, own, None, **options))
                else:
                    rows += tf.unstack(tf.gather(table, own))
            if work.mlp:
                logits = tf.nn.relu(tf.concat(rows, 1) @ mlp[0]) @ mlp[1]
            else:
                logits = tf.reduce_sum(rows[0] * (rows[2] - rows[1]), 1)
            loss = tf.reduce_sum(tf.nn.softplus(logits))
        optimizer.apply_gradients(zip(tape.gradient(loss, tables + mlp), tables + mlp, strict=True))
        return loss

    def prepare(call: int) -> tuple[Any, ...]:
        pairs = zip(work.tables, work.ids(call), strict=True)
        return ([(tf.RaggedTensor.from_tensor if t.bag else tf.constant)(i) for t, i in pairs],)

    return Contender(lambda ids: step(ids).numpy(), prepare)


def pytorch(work: Work, lazy_adam: bool = False, compiled: bool = False) -> Contender | None:
    """`torch.compile` takes no sparse gradient, so `compiled` is for all but the lookups."""
    if (torch := peer("torch")) is None:
        return None
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        print("skipped torch: this build cannot use the GPU")
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    layers = [
        torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)
        if spec.bag
        else torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
        for spec, array in zip(work.tables, work.initial_tables(), strict=True)
        for table in [torch.tensor(array, device=device)]
    ]
    mlp = [torch.tensor(w, device=device, requires_grad=True) for w in work.initial_mlp()]
    params = [layer.weight for layer in layers] + mlp
    if lazy_adam:
        optimizer = torch.optim.SparseAdam(params)
    else:
        optimizer = torch.optim.Adagrad(params, LEARNING_RATE, initial_accumulator_value=0.1)

    loss_of = torch.compile(_torch_loss, dynamic=False) if compiled else _torch_loss

    def run(ids: list[Any]) -> float:
        optimizer.zero_grad()
        rows = []
        for spec, layer, own in zip(work.tables, layers, ids, strict=True):
            rows += [layer(own)] if spec.bag else layer(own).unbind()
        loss = loss_of(torch, torch.cat(rows, 1) if work.mlp else rows, mlp)
        loss.backward()
        optimizer.step()
        return loss.item()  # on a GPU, this waits for the whole stream

    return Contender(
        run, lambda call: ([torch.tensor(i).long().to(device) for i in work.ids(call)],)
    )


def fbgemm(work: Work, rowwise: bool = False) -> Contender | None:
    """Its tables apply Adagrad themselves, fused into the backward pass."""
    training = cpu_peer("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    if training is None or (torch := peer("torch")) is None:
        return None
    if any(table.width % 4 for table in work.tables):
        print("skipped FBGEMM: it takes only widths that are multiples of 4")
        return None
    place = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    features = [i for i, t in enumerate(work.tables) for _ in range(1 if t.bag else t.lookups)]
    tables = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, *place) for table in work.tables],
        feature_table_map=features,
        optimizer=training.OptimType["EXACT_ROWWISE_ADAGRAD" if rowwise else "EXACT_ADAGRAD"],
        learning_rate=LEARNING_RATE,
    )
    for weights, initial in zip(
        tables.split_embedding_weights(), work.initial_tables(), strict=True
    ):
        weights.copy_(torch.from_numpy(initial))
    sizes = torch.tensor([work.tables[i].lookups if work.tables[i].bag else 1 for i in features])
    offsets = torch.cat([torch.tensor([0]), sizes.repeat_interleave(work.batch).cumsum(0)])
    mlp = [torch.tensor(weights, requires_grad=True) for weights in work.initial_mlp()]
    optimizers = (
        [torch.optim.Adagrad(mlp, LEARNING_RATE, initial_accumulator_value=0.1)] if mlp else []
    )

    def run(ids: Any) -> float:
        rows = tables(ids, offsets)
        loss = _torch_loss(torch, rows if work.mlp else rows.chunk(3, 1), mlp)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return Contender(
        run, lambda call: (torch.cat([torch.tensor(i).ravel() for i in work.ids(call)]).long(),)
    )


def _torch_loss(torch: Any, rows: Any, mlp: list[Any]) -> Any:
    logits = (rows @ mlp[0]).relu() @ mlp[1] if mlp else (rows[0] * (rows[2] - rows[1])).sum(1)
    return torch.nn.functional.softplus(logits).sum()
