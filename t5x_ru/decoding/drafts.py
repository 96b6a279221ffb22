"""Proposes a summary's next tokens from its source, as prompt lookup decoding does. Summaries often copy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from t5x_ru.decoding.interface import place_of
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.sampling import Samples

_LONGEST_MATCH = 4  # tokens
_RECENT, _WINDOW = 8, 16  # tokens of the summary, and of the source before a place, that settle a tie


def propose(
    search: Samples, source: Int[Array, "batch source"], length: int, options: RowOptions
) -> Int[Array, "batch length"]:
    """Returns what follows the place in the source that matches the most of the last tokens written.

    Of equal places, it takes the first of those that come after the most recently written tokens. So after
    a word of its own, a summary is expected to go on where it left off.
    """
    history, places = search.history[:, 0], jnp.arange(source.shape[1])
    back = place_of(search.steps, history, options)[:, None] - 1 - jnp.arange(_RECENT)
    latest = jnp.take_along_axis(history, back, axis=1, mode="clip")
    padded = jnp.pad(source, ((0, 0), (_WINDOW, 0)), constant_values=-2)
    before = padded[:, _WINDOW - 1 + places[:, None] - jnp.arange(_LONGEST_MATCH)]
    matched = (before == latest[:, None, :_LONGEST_MATCH]).cumprod(-1).sum(-1)
    is_recent = (padded[..., None] == latest[:, None]).any(-1).astype(jnp.int32)
    nearby = jax.lax.reduce_window(is_recent[:, :-1], 0, jax.lax.add, (1, _WINDOW), (1, 1), "VALID")
    following = (matched * (_WINDOW + 1) + nearby).argmax(1)[:, None] + jnp.arange(length)
    return jnp.maximum(jnp.take_along_axis(source, following, axis=1, mode="clip"), 0)
