"""The encoder-decoder Transformer (T5: Raffel et al., arXiv 1910.10683)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.data.batch import Batch
from t5x_ru.models.attention import Attention, View
from t5x_ru.models.config import Compute, ModelConfig
from t5x_ru.models.dropout import NO_DROPOUT, Dropout
from t5x_ru.models.layers import FeedForward, RMSNorm, TokenTable
from t5x_ru.models.positions import RelativeBias
from t5x_ru.sharding import constrain

Hidden = Float[Array, "batch length embed"]
Segments = Int[Array, "batch length"]
# Runs an attention block on its input: over whole rows in training, over a cache in decoding.
Reader = Callable[[Attention, Hidden], Hidden]


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, is_decoder: bool, rngs: nnx.Rngs) -> None:
        self.self_attention_norm = RMSNorm(config)
        self.self_attention = Attention(config, rngs)
        self.is_decoder = is_decoder
        if is_decoder:
            self.cross_attention_norm = RMSNorm(config)
            self.cross_attention = Attention(config, rngs)
        self.feed_forward_norm = RMSNorm(config)
        self.feed_forward = FeedForward(config, rngs)

    def __call__(
        self, x: Hidden, read_self: Reader, read_memory: Reader, dropout: Dropout = NO_DROPOUT
    ) -> Hidden:
        x += dropout.fork(0)(read_self(self.self_attention, self.self_attention_norm(x)))
        if self.is_decoder:
            x += dropout.fork(1)(read_memory(self.cross_attention, self.cross_attention_norm(x)))
        x += dropout.fork(2)(self.feed_forward(self.feed_forward_norm(x), dropout.fork(3)))
        return constrain(x, "batch")


class Stack(nnx.Module):
    """An encoder or a decoder. `layers` is a single Layer whose parameters have a leading layer axis."""

    def __init__(self, config: ModelConfig, is_decoder: bool, rngs: nnx.Rngs) -> None:
        self.is_decoder = is_decoder
        self.depth = config.decoder_layers if is_decoder else config.encoder_layers
        self.position_bias = RelativeBias(config, is_decoder, rngs)
        keys = jax.random.split(rngs.params(), self.depth)
        self.layers = jax.vmap(lambda key: Layer(config, is_decoder, nnx.Rngs(key)))(keys)
        self.final_norm = RMSNorm(config)

    def __call__(
        self,
        x: Hidden,
        segments: Segments,
        compute: Compute,
        dropout: Dropout,
        memory: tuple[Hidden, Segments] | None = None,
    ) -> Hidden:
        own_view = View(segments, segments, self.position_bias(x.shape[1]), causal=self.is_decoder)

        def apply(x: Hidden, numbered: tuple[Array, Layer]) -> tuple[Hidden, None]:
            index, layer = numbered
            masks = dropout.fork(0).fork(index)

            def read_self(attention: Attention, x: Hidden) -> Hidden:
                return attention(x, x, own_view, masks.fork(0))

            def read_memory(attention: Attention, x: Hidden) -> Hidden:
                assert memory is not None
                return attention(x, memory[0], View(segments, memory[1]), masks.fork(1))

            return layer(x, read_self, read_memory, masks.fork(2)), None

        x = constrain(dropout.fork(1)(x), "batch")
        x, _ = jax.lax.scan(apply, x, (jnp.arange(self.depth), self.layers), unroll=compute.unroll_layers)
        return dropout.fork(2)(self.final_norm(x))


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = TokenTable(config, 1.0, rngs)
        self.encoder = Stack(config, False, rngs)
        self.decoder = Stack(config, True, rngs)
        # Either way the first logits have unit variance.
        head_std = 1.0 if config.scale_output else config.embed_dim**-0.5
        self.head = None if config.tie_embeddings else TokenTable(config, head_std, rngs)
        if config.tie_embeddings:
            # A tied head first favours the very token it was given, by about this logit. In every
            # published size that is harmless and the gain is 1; a wide, shallow model must start lower.
            echo = math.sqrt(config.embed_dim / (1 + config.decoder_layers))
            self.decoder.final_norm.scale[...] *= head_std * min(math.log(config.vocab_size) / echo, 1)

    def __call__(
        self, batch: Batch, compute: Compute, dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "batch target vocab"]:
        """The float32 logits of each target token, given the inputs and the targets before it."""
        memory = self.encode(batch.inputs, batch.input_segments, compute, dropout.fork(0))
        with jax.named_scope("decoder"):
            x = self.embed(self._previous_tokens(batch.targets, batch.target_segments), compute)
            x = self.decoder(
                x, batch.target_segments, compute, dropout.fork(1), (memory, batch.input_segments)
            )
        return self.logits(x)

    @jax.named_scope("encoder")
    def encode(
        self,
        inputs: Int[Array, "batch length"],
        segments: Segments,
        compute: Compute,
        dropout: Dropout = NO_DROPOUT,
    ) -> Hidden:
        return self.encoder(self.embed(inputs, compute), segments, compute, dropout)

    def embed(self, tokens: Int[Array, "batch length"], compute: Compute) -> Hidden:
        return self.embedding.embed(tokens).astype(compute.dtype)

    @jax.named_scope("head")
    def logits(self, x: Hidden) -> Float[Array, "batch length vocab"]:
        if self.config.scale_output:
            x = (x.astype(jnp.float32) * self.config.embed_dim**-0.5).astype(x.dtype)
        return (self.embedding if self.head is None else self.head).logits(x)

    def _previous_tokens(
        self, targets: Int[Array, "batch length"], segments: Segments
    ) -> Int[Array, "batch length"]:
        """The targets moved one place right, with the start token at the head of each example."""
        previous_segments = jnp.pad(segments[:, :-1], ((0, 0), (1, 0)))
        return jnp.where(segments == previous_segments, jnp.roll(targets, 1, axis=1), self.config.start_id)
