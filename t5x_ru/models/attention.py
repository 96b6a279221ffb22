"""Multi-head attention: its projections, and what each position may see."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.models.config import ModelConfig
from t5x_ru.models.dropout import Dropout
from t5x_ru.models.layers import MASKED, Dense, contract

Heads = Float[Array, "batch heads length head_dim"]


def attend(
    queries: Heads,
    keys: Heads,
    values: Heads,
    visible: Bool[Array, "batch #query key"],
    bias: Float[Array, "heads #query key"] | None = None,
) -> Heads:
    """softmax(queries keys + bias) values, with the softmax in float32."""
    logits = contract("bhtd,bhsd->bhts", queries, keys, jnp.dtype("float32"))
    logits = jnp.where(visible[:, None], logits if bias is None else logits + bias, MASKED)
    return contract("bhts,bhsd->bhtd", jax.nn.softmax(logits).astype(values.dtype), values)


@dataclasses.dataclass(frozen=True)
class View:
    """What whole rows attend to: the keys of their own example, and only earlier ones if `causal`."""

    query_segments: Int[Array, "batch query"]
    key_segments: Int[Array, "batch key"]
    bias: Float[Array, "heads query key"] | None = None
    causal: bool = False

    def attend(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        visible = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        return attend(queries, keys, values, jnp.tril(visible) if self.causal else visible, self.bias)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        shape, axes = (config.embed_dim, config.num_heads * config.head_dim), ("embed", "heads")
        self.num_heads = config.num_heads
        self.query_scale = config.head_dim**-0.5 if config.style.scale_queries else None
        # T5 does not scale the logits; it starts the queries that much smaller.
        self.query = Dense(config, shape, axes, rngs, gain=config.head_dim**-0.5)
        self.key = Dense(config, shape, axes, rngs)
        self.value = Dense(config, shape, axes, rngs)
        self.output = Dense(config, shape[::-1], axes[::-1], rngs)

    def queries(self, x: Float[Array, "batch length embed"]) -> Heads:
        queries = self._split(self.query(x))
        return queries * self.query_scale if self.query_scale else queries

    def keys_and_values(self, x: Float[Array, "batch length embed"]) -> tuple[Heads, Heads]:
        return self._split(self.key(x)), self._split(self.value(x))

    def combine(self, heads: Heads) -> Float[Array, "batch length embed"]:
        return self.output(jax.lax.collapse(heads.swapaxes(1, 2), 2))

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Float[Array, "batch query embed"],
        source: Float[Array, "batch key embed"],
        view: View,
        dropout: Dropout,
    ) -> Float[Array, "batch query embed"]:
        keys, values = self.keys_and_values(source)
        # As in the original T5, a head's queries share one dropout mask. It can then fall on the values.
        values = dropout(values, (*values.shape[:3], 1))
        return self.combine(view.attend(self.queries(x), keys, values))

    def _split(self, x: Float[Array, "batch length joined"]) -> Heads:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
