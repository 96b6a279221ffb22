"""The decoding options of a batch, in which each row may have values of its own."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from t5x_ru.decoding.options import DecodingOptions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowOptions:
    """Only `shape` is compiled in, so a new length or temperature compiles nothing."""

    shape: DecodingOptions = dataclasses.field(metadata={"static": True})
    steps: Int[Array, "batch"]  # the most tokens to write
    min_steps: Int[Array, "batch"]
    top_k: Int[Array, "batch"]
    top_p: Float[Array, "batch"]
    temperature: Float[Array, "batch"]
    repetition_penalty: Float[Array, "batch"]
    length_penalty: Float[Array, "batch"]
    regularisers: dict[str, Float[Array, "batch"]]  # their weights
    seeds: UInt32[Array, "batch 2"]

    @classmethod
    def of(
        cls,
        rows: Sequence[DecodingOptions],
        seeds: Sequence[Sequence[int]],
        shape: DecodingOptions | None = None,
    ) -> "RowOptions":
        """Gathers the values of options that all fit one `shape`, by default that of the first."""
        shape = shape or rows[0].shape
        kinds = dict.fromkeys(["steps", "min_steps", "top_k"], "int32")
        kinds |= dict.fromkeys(["top_p", "temperature", "repetition_penalty", "length_penalty"], "float32")
        values = {
            name: np.minimum([float(getattr(row, name)) for row in rows], 2**30).astype(kind)
            for name, kind in kinds.items()
        }
        weights = {
            name: np.array([row.regularisers[name] for row in rows], "float32") for name in shape.regularisers
        }
        return cls(shape, **values, regularisers=weights, seeds=np.array(seeds, np.uint32))  # type: ignore[arg-type]

    def repeated(self, count: int) -> "RowOptions":
        """Returns the options with each row's values `count` times, for a row of each beam."""
        return jax.tree.map(lambda values: jnp.repeat(values, count, axis=0), self)

    def length_divisor(self, length: Int[Array, "batch #beams"]) -> Float[Array, "batch #beams"]:
        """Returns what the log-probability of `length` tokens is divided by to give its score."""
        base = length.astype(jnp.float32)
        base = (5 + base) / 6 if self.shape.length_normalization == "t5x" else base
        return base ** self.length_penalty[:, None]
