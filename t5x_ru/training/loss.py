"""Cross-entropy, with label smoothing and z-loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


@jax.named_scope("loss")
def summed_losses(
    logits: Float[Array, "batch length padded_vocab"],
    targets: Int[Array, "batch length"],
    counted: Bool[Array, "batch length"],
    vocab_size: int,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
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
