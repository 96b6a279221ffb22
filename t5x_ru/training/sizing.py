"""Row lengths that suit the data, and microbatches that suit the device."""

import math

import jax
import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Lengths
from t5x_ru.errors import UserError
from t5x_ru.models.config import ModelConfig
from t5x_ru.training.footprint import Grid, Placement, Workload
from t5x_ru.training.settings import Macros

_LONGEST_INPUT, _LONGEST_TARGET = 512, 1024
_CPU_MICROBATCH_TOKENS = 512  # a CPU is fastest on work that stays in its cache


def fitting_lengths(sizes: Int[np.ndarray, "examples 2"], known_input: int, config: ModelConfig) -> Lengths:
    """Room for every example, within limits: a few very long summaries must not slow all the others."""
    inputs, targets = sizes.T
    wanted = (
        min(inputs.max(), max(_LONGEST_INPUT, known_input)),
        min(targets.max(), 2 * np.percentile(targets, 95), _LONGEST_TARGET),
    )
    return Lengths(*(min(_round_up(length), config.longest or _round_up(length)) for length in wanted))


def usual_batch(on_cpu: bool, multiple: int) -> int:
    rows = 8 if on_cpu else 32
    return rows + -rows % multiple


def require_division(rows: int, microbatches: int, shards: int) -> None:
    if rows % (microbatches * shards):
        over = f"{shards} device{'s' * (shards > 1)}" + f" and {microbatches} microbatches" * (
            microbatches > 1
        )
        raise UserError(
            f"BATCH_SIZE {rows} does not divide over {over}; make it a multiple of {shards * microbatches}."
        )


def place(work: Workload, mesh: jax.sharding.Mesh, macros: Macros, given: Macros, moved: bool) -> Placement:
    """Fills in what `macros` leave open. A run that has `moved` to other devices keeps only what fits."""
    device, grid = mesh.local_devices[0], Grid(**mesh.shape)
    microbatches, remat = macros.get("NUM_MICROBATCHES"), macros.get("REMAT")
    if device.platform != "cpu":
        limit = device.memory_stats()["bytes_limit"]
        return (
            work.carry_over(grid, limit, macros, given)
            if moved
            else work.settle(grid, limit, microbatches, remat)
        )
    counts, tokens = work.microbatch_counts(grid), work.rows // grid.row_shards * sum(work.lengths)
    fewest = next((count for count in counts if tokens / count <= _CPU_MICROBATCH_TOKENS), counts[-1])
    return Placement(grid, microbatches or fewest, remat or "none")


def _round_up(length: float) -> int:
    return 16 * math.ceil(length / 16)
