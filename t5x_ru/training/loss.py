"""Cross-entropy or the entmax loss, from logits that are never all in memory at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.decoding.entmax import smooth_maximum
from t5x_ru.models.interface import Prediction
from t5x_ru.sharding import by_rows, constrain, shard_count

MOST_LOGITS = 1 << 26  # on a device at a time, unless one position of every row has more

Sums = tuple[Float[Array, ""], Float[Array, ""]]


def chunk_length(rows: float, length: int, vocab: float) -> int:
    """The positions of each row in a chunk, given one device's share of the rows and the vocabulary."""
    chunks = -(-length // max(int(MOST_LOGITS / (rows * vocab)), 1))
    return -(-length // chunks)


def in_chunks(
    losses: Callable[[Array, Array, Array], Sums], prediction: Prediction, mesh: jax.sharding.Mesh
) -> Sums:
    """`losses(logits, targets, counted)`, a few positions at a time. Only the first has a gradient.

    Each chunk's gradient is taken while its logits are there, so nothing is computed twice. Each shard
    of the batch sums its own gradient of the head, so that devices talk once, and not for every chunk.
    """
    head, states, targets, counted, given, _ = prediction
    rows, length = targets.shape
    size = chunk_length(rows / mesh.size, length, head.columns)
    if size == length:
        return losses(prediction.logits(), targets, counted)

    shards = shard_count(mesh, "batch")

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -length % size * (axis == 1)) for axis in range(array.ndim)])
        return jnp.moveaxis(padded.reshape(shards, rows // shards, -1, size, *array.shape[2:]), 2, 0)

    def forward(head: Any, *chunks: Any) -> tuple[Sums, tuple]:
        head = jax.tree.map(lambda table: constrain(table, "vocab"), head)
        measure = jax.value_and_grad(
            lambda head, states, given, *rest: losses(head(*states, *given), *rest), (0, 1), has_aux=True
        )

        def add(totals: tuple[Sums, Any], chunk: tuple[Array, ...]) -> tuple[tuple[Sums, Any], Array]:
            sums, (of_head, of_states) = jax.vmap(measure, (None, 0, 0, 0, 0))(head, *chunk)
            return jax.tree.map(lambda total, part: by_rows(total + part), totals, (sums, of_head)), of_states

        nothing = jax.tree.map(lambda like: jnp.zeros((shards, *jnp.shape(like))), ((0.0, 0.0), head))
        totals, of_states = jax.lax.scan(add, nothing, chunks)
        sums, of_head = jax.tree.map(lambda total: total.sum(0), totals)
        return sums, (of_head, of_states)

    def backward(gradients: tuple, weights: Sums) -> tuple:
        return *jax.tree.map(lambda one: (weights[0] * one).astype(one.dtype), gradients), None, None, None

    total = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    total.defvjp(forward, backward)
    return total(head, *jax.tree.map(split, (states, given, targets, counted)))


@jax.named_scope("loss")
def summed_losses(
    logits: Float[Array, "batch length padded_vocab"],
    targets: Int[Array, "batch length"],
    counted: Bool[Array, "batch length"],
    vocab_size: int,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    alpha: float = 1.0,
) -> Sums:
    """The objective and the plain loss, each summed over the `counted` tokens. Alpha 1 is cross-entropy.

    Smoothing moves that share of each target's probability evenly onto the whole vocabulary, as in
    PyTorch. The z-loss adds z_loss * log(Z)^2, which keeps the logits from drifting (PaLM, arXiv 2204.02311).
    """
    ids = jnp.arange(logits.shape[-1])
    log_z = smooth_maximum(logits, alpha)
    # A masked sum, unlike a gather, fuses with its neighbours and divides over a sharded vocabulary.
    plain = log_z - jnp.where(ids == targets[..., None], logits, 0).sum(-1)
    objective = plain
    if label_smoothing:
        uniform = log_z - jnp.where(ids < vocab_size, logits, 0).sum(-1) / vocab_size
        objective += label_smoothing * (uniform - plain)
    if z_loss:
        objective += z_loss * log_z**2
    return jnp.sum(objective, where=counted), jnp.sum(plain, where=counted)
