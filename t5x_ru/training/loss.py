"""Cross-entropy, with label smoothing and z-loss, from logits that are never all in memory at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.models.layers import Head
from t5x_ru.sharding import by_rows, constrain, shard_count

MOST_LOGITS = 1 << 26  # on a device at a time, unless one position of every row has more

Sums = tuple[Float[Array, ""], Float[Array, ""]]


def chunk_length(rows: float, length: int, vocab: float) -> int:
    """The positions of each row in a chunk, given one device's share of the rows and the vocabulary."""
    chunks = -(-length // max(int(MOST_LOGITS / (rows * vocab)), 1))
    return -(-length // chunks)


def in_chunks(
    losses: Callable[[Array, Array, Array], Sums],
    head: Head,
    mesh: jax.sharding.Mesh,
    states: Float[Array, "batch length embed"],
    targets: Int[Array, "batch length"],
    counted: Bool[Array, "batch length"],
) -> Sums:
    """`losses(head(states), targets, counted)`, a few positions at a time. Only the first has a gradient.

    Each chunk's gradient is taken while its logits are there, so nothing is computed twice. Each shard
    of the batch sums its own gradient of the head, so that devices talk once, and not for every chunk.
    """
    rows, length = targets.shape
    size = chunk_length(rows / mesh.size, length, len(head.tokens.table))
    if size == length:
        return losses(head(states), targets, counted)

    shards = shard_count(mesh, "batch")

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -length % size * (axis == 1)) for axis in range(array.ndim)])
        return jnp.moveaxis(padded.reshape(shards, rows // shards, -1, size, *array.shape[2:]), 2, 0)

    def forward(head: Head, *chunks: Array) -> tuple[Sums, tuple[Head, Array]]:
        head = jax.tree.map(lambda table: constrain(table, "vocab"), head)
        measure = jax.value_and_grad(
            lambda head, states, *rest: losses(head(states), *rest), (0, 1), has_aux=True
        )

        def add(totals: tuple[Sums, Head], chunk: tuple[Array, ...]) -> tuple[tuple[Sums, Head], Array]:
            sums, (of_head, of_states) = jax.vmap(measure, (None, 0, 0, 0))(head, *chunk)
            return jax.tree.map(lambda total, part: by_rows(total + part), totals, (sums, of_head)), of_states

        nothing = jax.tree.map(lambda like: jnp.zeros((shards, *jnp.shape(like))), ((0.0, 0.0), head))
        totals, of_states = jax.lax.scan(add, nothing, chunks)
        sums, of_head = jax.tree.map(lambda total: total.sum(0), totals)
        return sums, (of_head, of_states)

    def backward(gradients: tuple[Head, Array], weights: Sums) -> tuple:
        return *jax.tree.map(lambda one: (weights[0] * one).astype(one.dtype), gradients), None, None

    total = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    total.defvjp(forward, backward)
    return total(head, *map(split, (states, targets, counted)))


@jax.named_scope("loss")
def summed_losses(
    logits: Float[Array, "batch length padded_vocab"],
    targets: Int[Array, "batch length"],
    counted: Bool[Array, "batch length"],
    vocab_size: int,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Sums:
    """The objective and the plain cross-entropy, each summed over the `counted` tokens.

    Smoothing moves that share of each target's probability evenly onto the whole vocabulary, as in
    PyTorch. The z-loss adds z_loss * log(Z)^2, which keeps the logits from drifting (PaLM, arXiv 2204.02311).
    """
    ids = jnp.arange(logits.shape[-1])
    log_z = jax.nn.logsumexp(logits, axis=-1)
    # A masked sum, unlike a gather, fuses with its neighbours and divides over a sharded vocabulary.
    cross_entropy = log_z - jnp.where(ids == targets[..., None], logits, 0).sum(-1)
    objective = cross_entropy
    if label_smoothing:
        uniform = log_z - jnp.where(ids < vocab_size, logits, 0).sum(-1) / vocab_size
        objective += label_smoothing * (uniform - cross_entropy)
    if z_loss:
        objective += z_loss * log_z**2
    return jnp.sum(objective, where=counted), jnp.sum(cross_entropy, where=counted)
