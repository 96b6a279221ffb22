"""The compiled loop of every search. It pauses, so that finished documents can make way for others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_ru.decoding.beam_search import Beams
from t5x_ru.decoding.drafts import propose
from t5x_ru.decoding.interface import DecodingStrategy, Prompt
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.sampling import Samples


class DecodeState(NamedTuple):
    """Every array of the state has a row for each document."""

    search: DecodingStrategy
    model: Any  # the decoder's state
    options: RowOptions
    source: Int[Array, "batch length"]  # each document's tokens, and then -1


class PauseAt(NamedTuple):
    """The loop pauses at the first of these."""

    iterations: Int[Array, ""] | int
    capacity: Int[Array, ""] | int  # the steps that a row has room for in the KV cache
    fewest: Int[Array, ""] | int  # rows that are still live


def default_strategy(options: DecodingOptions) -> type[DecodingStrategy]:
    kind: Any = Beams if options.num_beams > 1 or options.regularisers else Samples
    return kind


def begin(
    model: Any,
    source: Int[Array, "batch length"],
    options: RowOptions,
    strategy: type[DecodingStrategy],
    prompt: Prompt | None = None,
) -> DecodeState:
    """Starts a search of each row. Without a prompt, summaries go on from the start token."""
    if prompt is None:
        prompt = jnp.full((len(source), 1), options.shape.decoder_start_token_id, jnp.int32)
    return DecodeState(strategy.init(prompt, options), model, options, source)


def run_steps(
    decoder: Any, state: DecodeState, wanted: Bool[Array, "batch"], limits: PauseAt, draft_length: int = 0
) -> tuple[DecodeState, Int[Array, ""]]:
    """Runs steps until the `wanted` rows reach one of the limits. Also returns how many it ran.

    With a `draft_length`, each step verifies that many tokens from the source. That takes `Samples` of one
    sequence, a `DraftDecoder`, and as much more room in the cache.
    """

    def goes_on(now: tuple[DecodeState, Array]) -> Bool[Array, ""]:
        search, iterations = now[0].search, now[1]
        live = search.live & wanted
        has_room = ~(live & (search.steps >= limits.capacity)).any()
        return (iterations < limits.iterations) & has_room & (live.sum() > limits.fewest)

    def advance(now: tuple[DecodeState, Array]) -> tuple[DecodeState, Array]:
        (search, model, options, source), iterations = now
        if draft_length:
            assert isinstance(search, Samples)
            stepped: Any = search.verify(
                decoder, model, propose(search, source, draft_length, options), options
            )
        else:
            stepped = search.step(decoder, model, options)
        return DecodeState(stepped[0], stepped[1], options, source), iterations + 1

    return jax.lax.while_loop(goes_on, advance, (state, jnp.int32(0)))
