"""All that a search knows of a model, and what it hands back."""

from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.decoding.options import DecodingOptions

Tree = TypeVar("Tree")


class Stepper(Protocol):
    """A model that has read a batch of documents. Its state is a pytree of arrays with a row for each."""

    def step(
        self, state: Any, tokens: Int[Array, "batch beams"], step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch beams vocab"], Any]:
        """Takes each beam's latest token, and gives the logits of the next."""

    def reorder(self, state: Any, parents: Int[Array, "batch beams"]) -> Any:
        """Makes each beam the continuation of its parent."""


class Hypotheses(NamedTuple):
    """Finished sequences, best first. A score of minus infinity marks an unfilled place."""

    tokens: Int[Array, "batch candidates steps"]
    lengths: Int[Array, "batch candidates"]
    scores: Float[Array, "batch candidates"]


def empty_history(rows: int, options: DecodingOptions) -> Int[Array, "batch beams steps+1"]:
    """The start token, then -1 where nothing is written yet. Step N reads place N and writes N + 1."""
    return (
        jnp.full((rows, options.width, options.steps + 1), -1, jnp.int32)
        .at[..., 0]
        .set(options.decoder_start_token_id)
    )


def is_end(tokens: Int[Array, "*shape"], options: DecodingOptions) -> Bool[Array, "*shape"]:
    return (tokens[..., None] == jnp.array(options.eos_token_id)).any(-1)


def select(tree: Tree, indices: Int[Array, "batch chosen"]) -> Tree:
    """From arrays that begin [batch, beams], each row's chosen beams."""
    return jax.tree.map(lambda array: jax.vmap(lambda row, chosen: row[chosen])(array, indices), tree)
