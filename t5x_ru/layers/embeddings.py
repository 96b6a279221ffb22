"""Token embeddings, and the output head that turns hidden states into logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from t5x_ru.layers.variables import Frozen, normal
from t5x_ru.ops.attention import MASKED
from t5x_ru.ops.compute import Compute
from t5x_ru.ops.linear import InferenceDense
from t5x_ru.ops.matmul import project_to_float32

Project = Callable[[Array, Array], Array]  # multiplies states by a transposed table, into float32
_ROW_MULTIPLE = 128  # so that a table divides over any tensor axis


def padded_size(vocab_size: int) -> int:
    """Returns the number of rows that a table has for so many tokens."""
    return -(-vocab_size // _ROW_MULTIPLE) * _ROW_MULTIPLE


class TokenTable(nnx.Module):
    """A table has a vector for each token, as an embedding, an output head or both.

    Padding rows are zero and stay so.
    """

    def __init__(self, size: int, width: int, std: float, rngs: nnx.Rngs) -> None:
        self.size = size
        table = normal(rngs, (padded_size(size), width), std)
        self.table = nnx.Param(
            jnp.where(jnp.arange(len(table))[:, None] < self.size, table, 0), axes=("vocab", "embed")
        )

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        return self.table[...].at[tokens].get(mode="promise_in_bounds")

    @property
    def rows(self) -> int:
        return len(self.table)

    def logits(self, x: Float[Array, "*batch embed"], project: Project) -> Float[Array, "*batch rows"]:
        return project(x, self.table[...])


class InferenceTable(nnx.Pytree):
    """This is a token table in a narrow type. It is never trained or stored."""

    def __init__(
        self,
        table: Float[Array, "rows embed"],
        gains: Float[Array, "embed"] | None,
        size: int,
        compute: Compute,
    ) -> None:
        """`gains` are the scales of the norm before it, if the table is a head.

        A few of those are large, and would take all of int8's range from the states' other channels. So the
        states and the table share them evenly, as in SmoothQuant (Xiao et al., arXiv 2211.10438).
        """
        self.size, self.rows, shares = size, len(table), None
        if gains is not None and compute.weights == "int8":
            shares = jnp.sqrt(jnp.maximum(jnp.abs(gains), 1e-4) / jnp.maximum(jnp.abs(table).max(0), 1e-4))
        self.shares, kernel = nnx.data(shares), (table if shares is None else table * shares).T
        self.linear = InferenceDense(kernel, None, compute, transposed=True)

    def embed(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        vectors = self.linear.columns(tokens)
        return vectors if self.shares is None else vectors / self.shares

    def logits(self, x: Float[Array, "*batch embed"], project: Project) -> Float[Array, "*batch rows"]:
        return self.linear(x if self.shares is None else x / self.shares, jnp.dtype("float32"))


class Head(nnx.Pytree):
    """The output head turns the last layer's states into float32 logits. It holds no other parameters."""

    def __init__(self, tokens: TokenTable | InferenceTable, bias: Frozen | None, scale: float) -> None:
        self.tokens, self.bias, self.scale = tokens, bias, scale
        self.size, self.columns = tokens.size, tokens.rows

    @jax.named_scope("head")
    def __call__(
        self, x: Float[Array, "*batch embed"], project: Project = project_to_float32
    ) -> Float[Array, "*batch vocab"]:
        x = x if self.scale == 1 else (x.astype(jnp.float32) * self.scale).astype(x.dtype)
        logits = self.tokens.logits(x, project)
        if self.columns > self.size:
            logits = jnp.where(jnp.arange(self.columns) < self.size, logits, MASKED)
        return logits if self.bias is None else logits + self.bias.fixed()[:, 0]
