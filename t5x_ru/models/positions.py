"""T5's relative position bias: a learnt number for each head and bucket of distances."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.models.config import ModelConfig
from t5x_ru.models.layers import normal


def bucket_of(
    offset: Int[np.ndarray, "*shape"], buckets: int, max_distance: int, causal: bool
) -> Int[np.ndarray, "*shape"]:
    """The bucket of each key position minus query position.

    Half the buckets hold one distance each, and the rest widen geometrically up to `max_distance`.
    Unless attention is causal, keys after the query have buckets of their own.
    """
    side = buckets if causal else buckets // 2
    distance = np.maximum(-offset, 0) if causal else np.abs(offset)
    exact = side // 2
    # In float32, as the published models were trained: rounding decides the edges of some buckets.
    ratio = np.maximum(distance, exact).astype(np.float32) / np.float32(exact)
    depth = np.log(ratio) / np.float32(np.log(max_distance / exact)) * np.float32(side - exact)
    bucket = np.where(distance < exact, distance, np.minimum(exact + depth.astype(np.int32), side - 1))
    return bucket if causal else bucket + side * (offset > 0)


class RelativeBias(nnx.Module):
    def __init__(self, config: ModelConfig, causal: bool, rngs: nnx.Rngs) -> None:
        self.causal, self.max_distance = causal, config.relative_max_distance
        shape = (config.relative_buckets, config.num_heads)
        self.table = nnx.Param(normal(rngs, shape, config.embed_dim**-0.5), axes=(None, None))

    def by_offset(self, length: int) -> Float[Array, "heads offsets"]:
        """The bias of the offsets from 1 - length to length."""
        table = self.table[...]
        return table[
            bucket_of(np.arange(1 - length, length + 1), len(table), self.max_distance, self.causal)
        ].T

    def __call__(self, length: int) -> Float[Array, "heads length length"]:
        """The bias of every pair. It serves packed rows too: offsets within an example stay the same."""
        # Rereading the repeated offsets in rows one shorter shifts each row by one. The gradient of
        # that is a plain sum, where a lookup for each pair would need a slow scatter.
        repeated = jnp.tile(self.by_offset(length), length)[:, : length * (2 * length - 1)]
        return repeated.reshape(-1, length, 2 * length - 1)[:, :, length - 1 :]
