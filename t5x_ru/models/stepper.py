"""The Transformer's decoder, a token at a time, for the searches in `t5x_ru.decoding`.

A document's beams are the query positions of one row. They share its cross-attention keys and
values, and one self-attention cache with a slot for each step and beam. Reordering beams copies
nothing in that cache: each beam only records which slots its ancestors wrote.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_ru.models.attention import Attention, Heads, attend
from t5x_ru.models.config import Compute
from t5x_ru.models.layers import Dense, TokenTable
from t5x_ru.models.transformer import Hidden, Layer, Segments, Transformer


class Cache(NamedTuple):
    layers: list[tuple[Heads, Heads]]  # keys and values, at position step * beams + beam
    ancestors: Int[Array, "batch beams steps"]


class TransformerStepper:
    """Encodes a batch of documents, then gives next-token logits. Make it inside the compiled function."""

    def __init__(
        self, model: Transformer, inputs: Int[Array, "batch length"], segments: Segments, compute: Compute
    ) -> None:
        self._compute = compute
        self._visible = segments[:, None, :] > 0
        if compute.encode_rows_singly:
            memory = jax.lax.map(
                lambda row: model.encode(row[0], row[1], compute)[0], (inputs[:, None], segments[:, None])
            )
        else:
            memory = model.encode(inputs, segments, compute)
        # Slicing and converting weights here keeps both out of the loop.
        self._model = jax.tree.map(
            lambda weight: _for_products(weight, compute), model, is_leaf=_is_matrix_module
        )
        stacked = self._model.decoder.layers
        self._layers: list[Layer] = [_unstack(stacked, index) for index in range(model.decoder.depth)]
        self._memory = [layer.cross_attention.keys_and_values(memory) for layer in self._layers]

    def start(self, beams: int, steps: int) -> Cache:
        rows, heads, _, head_dim = self._memory[0][0].shape
        empty = jnp.zeros((rows, heads, steps * beams, head_dim), self._compute.dtype)
        return Cache([(empty, empty)] * len(self._layers), jnp.full((rows, beams, steps), -1))

    def step(
        self, cache: Cache, tokens: Int[Array, "batch beams"], step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        rows, beams, steps = cache.ancestors.shape
        ancestors = cache.ancestors.at[:, :, step].set(jnp.arange(beams))
        own_slots = (ancestors[..., None] == jnp.arange(beams)).reshape(rows, beams, steps * beams)
        decoder = self._model.decoder
        written: list[tuple[Heads, Heads]] = []

        def slot_bias() -> Float[Array, "heads 1 slots"] | None:
            table = self._layers[index].position_bias or decoder.position_bias
            if table is None:
                return None
            by_step = jax.lax.dynamic_slice_in_dim(table.by_offset(steps), steps - 1 - step, steps, axis=1)
            return jnp.repeat(by_step, beams, axis=1)[:, None]

        def read_self(attention: Attention, x: Hidden) -> Hidden:
            keys, values = (
                jax.lax.dynamic_update_slice_in_dim(past, new, step * beams, axis=2)
                for past, new in zip(cache.layers[index], attention.keys_and_values(x), strict=True)
            )
            written.append((keys, values))
            return attention.combine(attend(attention.queries(x), keys, values, own_slots, slot_bias()))

        def read_memory(attention: Attention, x: Hidden) -> Hidden:
            return attention.combine(attend(attention.queries(x), *self._memory[index], self._visible))

        x = decoder.begin(self._model.embed(tokens), step, self._compute)
        for index in range(len(self._layers)):
            x = self._layers[index](x, read_self, read_memory)
        logits = self._model.logits(decoder.finish(x))
        return logits[..., : self._model.config.vocab_size], Cache(written, ancestors)

    def reorder(self, cache: Cache, parents: Int[Array, "batch beams"]) -> Cache:
        return cache._replace(ancestors=jnp.take_along_axis(cache.ancestors, parents[..., None], axis=1))


def _is_matrix_module(node: object) -> bool:
    return isinstance(node, Dense | TokenTable)


def _for_products(node: object, compute: Compute) -> object:
    return (
        jax.tree.map(lambda weight: weight.astype(compute.dtype), node) if _is_matrix_module(node) else node
    )


def _unstack(layers: Layer, index: int) -> Layer:
    return jax.tree.map(lambda weight: weight[index], layers)
