"""Unstacks, fuses and converts a Transformer's weights for decoding. The result is never stored."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from t5x_ru.layers.embeddings import InferenceTable, TokenTable
from t5x_ru.layers.transformer import Stack
from t5x_ru.models.config import ModelConfig
from t5x_ru.models.transformer import Transformer
from t5x_ru.models.transformer_config import TransformerConfig
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.devices import paced
from t5x_ru.ops.linear import Dense, Linear
from t5x_ru.ops.quantization import quantize

# A block of a layer, a projection that it gets, and those that this replaces.
_PROJECTIONS = [
    ("self_attention", "fused", ["query", "key", "value"]),
    ("self_attention", "output", ["output"]),
    ("cross_attention", "query", ["query"]),
    ("cross_attention", "fused", ["key", "value"]),
    ("cross_attention", "output", ["output"]),
    *(("feed_forward", name, [name]) for name in ("gate", "up", "down")),
]
_TABLES = ("embedding", "encoder_embedding", "head")


def narrowed(name: str, read: Callable[[str], jax.Array], config: ModelConfig, compute: Compute) -> Any:
    """Reads a parameter into the type that it will decode in, so that loading can drop its float32."""
    if not isinstance(config, TransformerConfig):
        return read(name)
    if name in (f"{table}.table" for table in _TABLES):
        gains = None
        if name == ("embedding.table" if config.tie_embeddings else "head.table"):
            norm = "final_norm" if config.of_decoder.style.norm_first else "layers.feed_forward_norm"
            gains = jnp.atleast_2d(read(f"decoder.{norm}.scale"))[-1]
        return _narrow_table(read(name), gains, config.vocab_size, compute)
    if not (".layers." in name and name.endswith(".kernel")):
        return read(name)
    return quantize(read(name), -2) if compute.weights == "int8" else read(name).astype(compute.weights)


def to_decoding_form(model: Transformer, compute: Compute) -> None:
    """Converts the model in place, a matrix at a time, so that the weights are never in memory twice."""
    for name, stack in model.stacks().items():
        setattr(model, name, _converted(stack, compute))
    for name in _TABLES:
        if (tokens := getattr(model, name)) and isinstance(
            narrow := tokens.table.get_value(), InferenceTable
        ):
            setattr(model, name, nnx.data(narrow))
    if compute.dtype != "float32" and isinstance(head := model.heads()["tokens"].tokens, TokenTable):
        model.head = nnx.data(_narrow_table(head.table[...], None, head.size, compute))


@functools.partial(jax.jit, static_argnames=("size", "compute"))
def _narrow_table(table: jax.Array, gains: jax.Array | None, size: int, compute: Compute) -> InferenceTable:
    return InferenceTable(table, gains, size, compute)


def _converted(stack: Stack, compute: Compute) -> Stack:
    derived = []
    for block, name, sources in _PROJECTIONS:
        owner = getattr(stack.layers, block, None)
        parts: list[Any] = [getattr(owner, source, None) for source in sources]
        if parts[0] is None:
            continue
        groups = stack.layers.self_attention.num_heads if name == "fused" else 1
        few_rows = stack.is_decoder and sources[0] != "key"  # the others read documents
        made = [paced(_project(parts, index, compute, groups, few_rows)) for index in range(stack.depth)]
        derived.append((block, name, jax.block_until_ready(made)))
        for source in sources:
            setattr(owner, source, None)
    stack = jax.jit(Stack.unrolled)(stack)
    for block, name, made in derived:
        for layer, projection in zip(stack.layers, made, strict=True):
            setattr(getattr(layer, block), name, nnx.data(projection))
    return stack


@functools.partial(jax.jit, static_argnames=("compute", "groups", "few_rows"))
def _project(parts: list[Dense], layer: int, compute: Compute, groups: int, few_rows: bool) -> Linear:
    fused = Dense.joined(jax.tree.map(lambda weight: weight[layer], parts), groups)
    return fused.for_inference(compute, few_rows)
