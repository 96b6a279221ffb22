"""The layers that act on each position alone.

Parameters are float32 and name their logical axes. A layer computes in the type of its input.
Einsum letters: b batch, t query position, s key position, h head, d head width, e embed, v vocabulary.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.models.config import ACTIVATIONS, ModelConfig
from t5x_ru.models.dropout import Dropout

MASKED = -1e30  # finite, so that a row with nothing to attend to stays free of NaN


def contract(equation: str, left: Array, right: Array, result: jnp.dtype | None = None) -> Array:
    """An einsum in the type of `left`. Float32 means float32, which accelerators would otherwise round."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(
        equation, left, right.astype(left.dtype), precision=precision, preferred_element_type=result
    )


def normal(rngs: nnx.Rngs, shape: tuple[int, int], std: float) -> Float[Array, "rows columns"]:
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


class Frozen(nnx.Param):
    """Stored and exported like a parameter, and never trained."""

    def fixed(self) -> Array:
        return jax.lax.stop_gradient(self[...])


class Dense(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        shape: tuple[int, int],
        axes: tuple[str, str],
        rngs: nnx.Rngs,
        gain: float = 1.0,
    ) -> None:
        self.kernel = nnx.Param(
            normal(rngs, shape, config.style.init_std or gain * shape[0] ** -0.5), axes=axes
        )
        self.bias = nnx.Param(jnp.zeros(shape[1]), axes=axes[1:]) if config.style.biases else None

    def __call__(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch outer"]:
        y = contract("...i,io->...o", x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Norm(nnx.Module):
    """RMSNorm, or LayerNorm in a style with biases."""

    def __init__(self, config: ModelConfig) -> None:
        self.epsilon = config.norm_epsilon
        self.scale = nnx.Param(jnp.ones(config.embed_dim), axes=(None,))
        self.bias = nnx.Param(jnp.zeros(config.embed_dim), axes=(None,)) if config.style.biases else None

    def __call__(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch embed"]:
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(axis=-1, keepdims=True)
        wide = (
            wide
            * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
            * self.scale[...]
        )
        return (wide if self.bias is None else wide + self.bias[...]).astype(x.dtype)


class TokenTable(nnx.Module):
    """A vector for each token: an embedding, an output head, or both. Padding rows are zero and stay so."""

    def __init__(self, config: ModelConfig, std: float, rngs: nnx.Rngs) -> None:
        self.size = config.vocab_size
        table = normal(rngs, (config.padded_vocab_size, config.embed_dim), std)
        self.table = nnx.Param(
            jnp.where(self._is_token(len(table))[:, None], table, 0), axes=("vocab", "embed")
        )

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return self.table[...].at[tokens].get(mode="promise_in_bounds")

    def logits(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        logits = contract("...e,ve->...v", x, self.table[...], jnp.dtype("float32"))
        rows = logits.shape[-1]
        return logits if rows == self.size else jnp.where(self._is_token(rows), logits, MASKED)

    def _is_token(self, rows: int) -> Array:
        return jnp.arange(rows) < self.size


class FeedForward(nnx.Module):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) when gated."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        shape, axes = (config.embed_dim, config.mlp_dim), ("embed", "mlp")
        self.activation = config.activation
        self.gate = Dense(config, shape, axes, rngs) if config.gated else None
        self.up = Dense(config, shape, axes, rngs)
        self.down = Dense(config, shape[::-1], axes[::-1], rngs)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Float[Array, "*batch embed"], dropout: Dropout) -> Float[Array, "*batch embed"]:
        activate = ACTIVATIONS[self.activation]
        hidden = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        return self.down(dropout(hidden))
