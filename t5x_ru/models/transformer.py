"""The encoder-decoder Transformer, in any of the styles of `styles.py`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.data.batch import Batch
from t5x_ru.models.attention import Attention, View
from t5x_ru.models.config import REMAT_CHOICES, Compute, ModelConfig
from t5x_ru.models.dropout import NO_DROPOUT, Dropout
from t5x_ru.models.layers import FeedForward, Frozen, Norm, TokenTable
from t5x_ru.models.positions import ABSOLUTE_POSITIONS, RelativeBias, positions_in
from t5x_ru.sharding import constrain

_MOST_UNROLLED = 4  # layers; compiling takes longer with each

Hidden = Float[Array, "batch length embed"]
Segments = Int[Array, "batch length"]
# Runs an attention block on its input: over whole rows in training, over a cache in decoding.
Reader = Callable[[Attention, Hidden], Hidden]


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, is_decoder: bool, rngs: nnx.Rngs) -> None:
        self.is_decoder, self.norm_first = is_decoder, config.style.norm_first
        self.self_attention_norm = Norm(config)
        self.self_attention = Attention(config, rngs)
        if is_decoder:
            self.cross_attention_norm = Norm(config)
            self.cross_attention = Attention(config, rngs)
        self.feed_forward_norm = Norm(config)
        self.feed_forward = FeedForward(config, rngs)
        own_bias = config.style.positions == "relative_by_layer"
        self.position_bias = RelativeBias(config, is_decoder, rngs) if own_bias else None

    def __call__(
        self, x: Hidden, read_self: Reader, read_memory: Reader, dropout: Dropout = NO_DROPOUT
    ) -> Hidden:
        def add(x: Hidden, block: Callable[[Hidden], Hidden], norm: Norm, mask: int) -> Hidden:
            if self.norm_first:
                return x + dropout.fork(mask)(block(norm(x)))
            return norm(x + dropout.fork(mask)(block(x)))

        x = add(x, lambda x: read_self(self.self_attention, x), self.self_attention_norm, 0)
        if self.is_decoder:
            x = add(x, lambda x: read_memory(self.cross_attention, x), self.cross_attention_norm, 1)
        x = add(x, lambda x: self.feed_forward(x, dropout.fork(3)), self.feed_forward_norm, 2)
        return constrain(x, "batch")


class Stack(nnx.Module):
    """An encoder or a decoder. `layers` is a single Layer whose parameters have a leading layer axis."""

    def __init__(self, config: ModelConfig, is_decoder: bool, rngs: nnx.Rngs) -> None:
        style = config.style
        self.is_decoder, self.final_dropout = is_decoder, style.final_dropout
        self.depth = config.decoder_layers if is_decoder else config.encoder_layers
        self.position_bias = RelativeBias(config, is_decoder, rngs) if style.positions == "relative" else None
        absolute = ABSOLUTE_POSITIONS.get(style.positions)
        self.positions = absolute(config, rngs) if absolute else None
        self.embedding_norm = Norm(config) if style.embedding_norm else None
        keys = jax.random.split(rngs.params(), self.depth)
        self.layers = jax.vmap(lambda key: Layer(config, is_decoder, nnx.Rngs(key)))(keys)
        self.final_norm = Norm(config) if style.norm_first else None

    def __call__(
        self,
        embedded: Hidden,
        segments: Segments,
        compute: Compute,
        dropout: Dropout,
        memory: tuple[Hidden, Segments] | None = None,
    ) -> Hidden:
        length = segments.shape[1]
        shared_bias = self.position_bias(length) if self.position_bias else None

        def apply(x: Hidden, numbered: tuple[Array, Layer]) -> tuple[Hidden, None]:
            index, layer = numbered
            masks = dropout.fork(0).fork(index)
            bias = layer.position_bias(length) if layer.position_bias else shared_bias

            def read_self(attention: Attention, x: Hidden) -> Hidden:
                return attention(x, x, View(segments, segments, bias, self.is_decoder), masks.fork(0))

            def read_memory(attention: Attention, x: Hidden) -> Hidden:
                assert memory is not None
                return attention(x, memory[0], View(segments, memory[1]), masks.fork(1))

            return layer(x, read_self, read_memory, masks.fork(2)), None

        x = constrain(dropout.fork(1)(self.begin(embedded, positions_in(segments), compute)), "batch")
        unroll = compute.unroll_layers and self.depth <= _MOST_UNROLLED
        policy = REMAT_CHOICES[compute.remat]
        body = jax.checkpoint(apply, policy=policy, prevent_cse=unroll) if policy else apply
        x, _ = jax.lax.scan(body, x, (jnp.arange(self.depth), self.layers), unroll=unroll)
        return dropout.fork(2)(self.finish(x)) if self.final_dropout else self.finish(x)

    def begin(self, embedded: Hidden, positions: Int[Array, "*#places"], compute: Compute) -> Hidden:
        """What the first layer reads."""
        x = embedded + self.positions(positions) if self.positions else embedded
        return (self.embedding_norm(x) if self.embedding_norm else x).astype(compute.dtype)

    def finish(self, x: Hidden) -> Hidden:
        return self.final_norm(x) if self.final_norm else x


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        style, width = config.style, config.embed_dim
        # A tied head first favours the very token it was given. In every published size that is
        # harmless and the damping is 1; a wide, shallow model must start lower to guess uniformly.
        echo = (style.init_std or width**-0.5) * width / math.sqrt(1 + config.decoder_layers)
        damping = min(math.log(config.vocab_size) / echo, 1)
        self.embedding = TokenTable(config, style.init_std * damping if style.init_std else 1.0, rngs)
        self.encoder = Stack(config, False, rngs)
        self.decoder = Stack(config, True, rngs)
        # Either way T5's first logits have unit variance.
        head_std = 1.0 if config.scale_output else width**-0.5
        self.head = None if config.tie_embeddings else TokenTable(config, head_std, rngs)
        if config.tie_embeddings and self.decoder.final_norm and not style.init_std:
            self.decoder.final_norm.scale[...] *= head_std * damping
        rows = config.padded_vocab_size
        self.logits_bias = Frozen(jnp.zeros((rows, 1)), axes=("vocab", None)) if style.biases else None

    def __call__(
        self, batch: Batch, compute: Compute, dropout: Dropout = NO_DROPOUT
    ) -> Float[Array, "batch target vocab"]:
        """The float32 logits of each target token, given the inputs and the targets before it."""
        return self.predict(batch, compute, dropout)[0]

    def predict(
        self, batch: Batch, compute: Compute, dropout: Dropout
    ) -> tuple[Float[Array, "batch target vocab"], Float[Array, "batch masks vocab"] | None]:
        """Those logits, and the encoder's own at the batch's masked places, if it has any."""
        memory = self.encode(batch.inputs, batch.input_segments, compute, dropout.fork(0))
        with jax.named_scope("decoder"):
            x = self.embed(self._previous_tokens(batch.targets, batch.target_segments))
            x = self.decoder(
                x, batch.target_segments, compute, dropout.fork(1), (memory, batch.input_segments)
            )
        if batch.masked is None:
            return self.logits(x), None
        return self.logits(x), self.logits(jnp.take_along_axis(memory, batch.masked[..., :1], axis=1))

    @jax.named_scope("encoder")
    def encode(
        self,
        inputs: Int[Array, "batch length"],
        segments: Segments,
        compute: Compute,
        dropout: Dropout = NO_DROPOUT,
    ) -> Hidden:
        return self.encoder(self.embed(inputs), segments, compute, dropout)

    def embed(self, tokens: Int[Array, "batch length"]) -> Hidden:
        x = self.embedding.embed(tokens).astype(jnp.float32)
        if self.config.style.fixed_padding:
            x = jnp.where((tokens == self.config.pad_id)[..., None], jax.lax.stop_gradient(x), x)
        return x * math.sqrt(self.config.embed_dim) if self.config.scale_embedding else x

    @jax.named_scope("head")
    def logits(self, x: Hidden) -> Float[Array, "batch length vocab"]:
        if self.config.scale_output:
            x = (x.astype(jnp.float32) * self.config.embed_dim**-0.5).astype(x.dtype)
        logits = (self.embedding if self.head is None else self.head).logits(x)
        return logits if self.logits_bias is None else logits + self.logits_bias.fixed()[:, 0]

    def _previous_tokens(
        self, targets: Int[Array, "batch length"], segments: Segments
    ) -> Int[Array, "batch length"]:
        """The targets moved one place right, with the start token at the head of each example."""
        return jnp.where(positions_in(segments) > 0, jnp.roll(targets, 1, axis=1), self.config.start_id)
