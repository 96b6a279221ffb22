"""Runs a Transformer's decoder a token at a time, for the searches in `t5x_ru.decoding`.

A document's beams are the query positions of one row. They share its cross-attention keys and
values, and one self-attention cache with a slot for each step and beam. Reordering beams copies
nothing in that cache: each beam only records which slots its ancestors wrote.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.layers.attention import Attention
from t5x_ru.layers.norms import Norm
from t5x_ru.layers.positions import RelativeBias, positions_in
from t5x_ru.layers.transformer import Hidden, Layer, Segments
from t5x_ru.models.decoding_form import to_decoding_form
from t5x_ru.models.transformer import Transformer
from t5x_ru.ops.backends import BoundAttention
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.devices import paced
from t5x_ru.ops.kv_cache import CachePart, KVCache
from t5x_ru.parallel.sharding import by_rows, constrain

# Up to this many, each beam looks at all the beams' slots through a mask, as one matmul. With more, that
# square of the beams would cost more than gathering each one's own slots.
MOST_MASKED_BEAMS = 8

KeysAndValues = list[Float[Array, "batch length heads head_dim"]]


class DecoderCache(NamedTuple):
    memory: list[
        KVCache
    ]  # each layer's cross-attention keys and values, which are zero past a document's end
    visible: Bool[Array, "batch 1 length"]
    written: list[KVCache]  # at step * beams + beam
    ancestors: Int[Array, "batch beams steps"]


class Queries(NamedTuple):
    """Queries say where a step's queries stand in the self-attention cache."""

    steps: Int[Array, "batch #query"]  # the position of each
    ancestors: Int[Array, "batch query steps"]  # the beam whose slot it sees at each step, or -1


class TransformerDecoder(nnx.Pytree):
    """This is a Transformer's `Decoder`. It converts the model in place."""

    def __init__(self, model: Transformer, compute: Compute) -> None:
        to_decoding_form(model, compute)
        self.model, self.compute = model, compute

    def prefill(self, inputs: Int[Array, "batch length"], segments: Segments) -> list[KeysAndValues]:
        """Encodes the documents. Outside compiled code, one small program serves every layer."""
        x, own = self._first_layer_inputs(inputs, segments)
        for layer in self.model.encoder.layers:
            x = paced(_encode(layer, x, own))
        norm = self.model.encoder.final_norm
        return [
            paced(_cross_attention_heads(layer.cross_attention, norm, x))
            for layer in self.model.decoder.layers
        ]

    @jax.jit
    def _first_layer_inputs(
        self, inputs: Int[Array, "batch length"], segments: Segments
    ) -> tuple[Hidden, BoundAttention]:
        encoder = self.model.encoder
        x = encoder.begin(self.model.embed_inputs(inputs, segments), positions_in(segments), self.compute)
        return constrain(x, "batch"), encoder.self_attention(segments, self.compute)

    def start(
        self, prefilled: list[KeysAndValues], visible: Bool[Array, "batch length"], beams: int, steps: int
    ) -> DecoderCache:
        memory = [
            self.compute.kv_cache(keys.swapaxes(1, 2), values.swapaxes(1, 2)) for keys, values in prefilled
        ]
        written, ancestors = (
            [cache.emptied() for cache in memory],
            jnp.zeros((len(visible), beams, 0), jnp.int32),
        )
        return self.extend(DecoderCache(memory, visible[:, None], written, ancestors), steps)

    def extend(self, cache: DecoderCache, steps: int) -> DecoderCache:
        """Lengthens the KV cache. Outside compiled code, this copies nothing of the memory."""
        written, ancestors = _lengthen(cache.written, cache.ancestors, steps)
        return cache._replace(written=written, ancestors=ancestors)

    def step(
        self, cache: DecoderCache, tokens: Int[Array, "batch beams"], steps: Int[Array, "batch"]
    ) -> tuple[Float[Array, "batch beams vocab"], DecoderCache]:
        places, now = jnp.arange(cache.ancestors.shape[2]), steps[:, None, None]
        ancestors = jnp.where(places == now, jnp.arange(tokens.shape[1])[:, None], cache.ancestors)
        queries = Queries(steps[:, None], jnp.where(places <= now, ancestors, -1))
        return self._run(cache._replace(ancestors=ancestors), tokens, queries)

    def verify(
        self, cache: DecoderCache, tokens: Int[Array, "batch places"], steps: Int[Array, "batch"]
    ) -> tuple[Float[Array, "batch places vocab"], DecoderCache]:
        own = steps[:, None] + jnp.arange(tokens.shape[1])
        earlier = jnp.arange(cache.ancestors.shape[2]) <= own[..., None]
        return self._run(cache, tokens, Queries(own, jnp.where(earlier, 0, -1)))

    def reorder(self, cache: DecoderCache, parents: Int[Array, "batch beams"]) -> DecoderCache:
        return cache._replace(ancestors=jnp.take_along_axis(cache.ancestors, parents[..., None], axis=1))

    def _run(
        self, cache: DecoderCache, tokens: Int[Array, "batch query"], queries: Queries
    ) -> tuple[Float[Array, "batch query vocab"], DecoderCache]:
        decoder, written, (_, beams, _) = self.model.decoder, [], cache.ancestors.shape
        x = decoder.begin(self.model.embed(tokens), self._positions(cache, queries.steps), self.compute)
        shared = _bias(decoder.position_bias, queries, beams)
        for layer, memory, past in zip(decoder.layers, cache.memory, cache.written, strict=True):
            bias = _bias(layer.position_bias, queries, beams) if layer.position_bias else shared
            x, past = _apply(layer, x, queries, bias, past, memory, cache.visible, beams, self.compute)
            written.append(past)
        logits = self.model.heads()["tokens"](decoder.finish(x), self.compute.step_logits)
        return logits[..., : self.model.config.vocab_size], cache._replace(written=written)

    def _positions(
        self, cache: DecoderCache, steps: Int[Array, "batch #query"]
    ) -> Int[Array, "batch #query"]:
        return steps


_encode = jax.jit(Layer.over_rows)


@functools.partial(jax.jit, static_argnames="steps")
def _lengthen(
    written: list[KVCache], ancestors: Int[Array, "batch beams room"], steps: int
) -> tuple[list[KVCache], Int[Array, "batch beams steps"]]:
    _, beams, capacity = ancestors.shape
    longer = [cache.lengthened((steps - capacity) * beams) for cache in written]
    return jax.tree.map(by_rows, (longer, jnp.pad(ancestors, ((0, 0), (0, 0), (0, steps - capacity)))))


@jax.jit
def _cross_attention_heads(attention: Attention, final_norm: Norm | None, x: Hidden) -> KeysAndValues:
    return [heads.swapaxes(1, 2) for heads in attention.of_source(final_norm(x) if final_norm else x)]


def _bias(
    table: RelativeBias | None, queries: Queries, beams: int
) -> Float[Array, "batch heads #query slots"] | None:
    """Returns the position bias of each slot that `_apply` attends over."""
    if table is None:
        return None
    steps = queries.ancestors.shape[2]
    offsets = jnp.arange(steps) - queries.steps[..., None] + steps - 1
    by_step = table.by_offset(steps).at[:, offsets].get(mode="clip").swapaxes(0, 1)
    return by_step if beams > MOST_MASKED_BEAMS else jnp.repeat(by_step, beams, axis=-1)


@functools.partial(jax.jit, static_argnames=("beams", "compute"))  # so that all the layers share one trace
def _apply(
    layer: Layer,
    x: Hidden,
    queries: Queries,
    bias: Float[Array, "batch heads #query slots"] | None,
    written: KVCache,
    memory: KVCache,
    visible: Bool[Array, "batch 1 length"],
    beams: int,
    compute: Compute,
) -> tuple[Hidden, KVCache]:
    ancestors = queries.ancestors

    def read_self(attention: Attention, x: Hidden) -> Hidden:
        nonlocal written
        heads, keys, values = attention.project(x, x)
        written = written.written(keys, values, queries.steps[:, 0] * beams)
        own: CachePart = written, jax.lax.collapse(ancestors[..., None] == jnp.arange(beams), 2)
        if beams > MOST_MASKED_BEAMS:
            own = (
                written.of_beams(jnp.arange(ancestors.shape[2]) * beams + jnp.maximum(ancestors, 0)),
                ancestors >= 0,
            )
        prompt = [] if layer.reads_memory else [(memory, visible)]  # which a lone decoder goes on from
        return attention.combine(compute.attend_cached(heads, [*prompt, own], bias))

    def read_memory(attention: Attention, x: Hidden) -> Hidden:
        return attention.combine(compute.attend_cached(attention.queries(x), [(memory, visible)]))

    return layer(x, read_self, read_memory), written
