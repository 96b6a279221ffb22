"""Row lengths that suit the data, and microbatches that suit the device."""

import math

import jax
import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Lengths
from t5x_ru.errors import UserError
from t5x_ru.models.config import Compute, ModelConfig
from t5x_ru.models.parameters import count_parameters
from t5x_ru.sharding import shard_count

_LONGEST_INPUT, _LONGEST_TARGET = 512, 1024
_CPU_MICROBATCH_TOKENS = 512  # a CPU is fastest on work that stays in its cache
_MEMORY_SHARE = 0.85


def fitting_lengths(sizes: Int[np.ndarray, "examples 2"], known_input: int, config: ModelConfig) -> Lengths:
    """Room for every example, within limits: a few very long summaries must not slow all the others."""
    inputs, targets = sizes.T
    wanted = (
        min(inputs.max(), max(_LONGEST_INPUT, known_input)),
        min(targets.max(), 2 * np.percentile(targets, 95), _LONGEST_TARGET),
    )
    return Lengths(*(min(_round_up(length), config.longest or _round_up(length)) for length in wanted))


def divides(rows: int, microbatches: int, mesh: jax.sharding.Mesh) -> bool:
    return rows % (microbatches * shard_count(mesh, "batch")) == 0


def require_division(rows: int, microbatches: int, mesh: jax.sharding.Mesh) -> None:
    if not divides(rows, microbatches, mesh):
        shards = shard_count(mesh, "batch")
        over = f"{shards} device{'s' * (shards > 1)}" + f" and {microbatches} microbatches" * (
            microbatches > 1
        )
        raise UserError(
            f"BATCH_SIZE {rows} does not divide over {over}; make it a multiple of {shards * microbatches}."
        )


def fitting_microbatches(
    rows: int, lengths: Lengths, config: ModelConfig, mesh: jax.sharding.Mesh, compute: Compute
) -> int:
    """The fewest equal parts of a batch of which a device takes one at a time."""
    device = mesh.local_devices[0]
    if device.platform == "cpu":
        most = _CPU_MICROBATCH_TOKENS / sum(lengths)
    else:
        # Weights, their low-precision copy, two optimizer statistics, a gradient and its running sum.
        state = 22 * count_parameters(config) / (mesh.shape["fsdp"] * mesh.shape["tensor"])
        room = _MEMORY_SHARE * device.memory_stats()["bytes_limit"] - state
        most = room * mesh.shape["tensor"] / activation_bytes(lengths, config, compute)
    own = rows // shard_count(mesh, "batch")
    return next((parts for parts in range(1, own) if own % parts == 0 and own / parts <= most), own)


def activation_bytes(lengths: Lengths, config: ModelConfig, compute: Compute) -> int:
    """An upper estimate of what the backward pass keeps for one row."""
    width = 2 if compute.dtype == "bfloat16" else 4
    heads = config.num_heads * config.head_dim
    block = config.embed_dim * (8 + 2 * width)  # a norm, in float32, and a dropout mask
    feed_forward = block + config.mlp_dim * width * (8 if config.gated else 4)

    def attention(queries: int, keys: int) -> int:
        return (
            queries * (block + 2 * width * heads + keys * config.num_heads * (5 + width))
            + keys * 2 * width * heads
        )

    inputs, targets = lengths
    encoder = attention(inputs, inputs) + inputs * feed_forward
    decoder = attention(targets, targets) + attention(targets, inputs) + targets * feed_forward
    return (
        config.encoder_layers * encoder
        + config.decoder_layers * decoder
        + 12 * targets * config.padded_vocab_size
    )


def _round_up(length: float) -> int:
    return 16 * math.ceil(length / 16)
