"""The compiled programs with which the engine fills, advances and resizes its batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_ru.decoding.interface import DecodingStrategy, Hypotheses
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.search import DecodeState, PauseAt, begin, run_steps
from t5x_ru.models.interface import Decoder
from t5x_ru.parallel.sharding import by_rows


class Spans(NamedTuple):
    """Spans say where documents lie in a batch of packed rows."""

    row: Int[Any, "documents"]
    start: Int[Any, "documents"]
    length: Int[Any, "documents"]


class Documents(NamedTuple):
    """These are encoded documents that are about to join a batch. Every array has a row for each."""

    prefilled: Any  # as `unpack` gives it
    source: Int[Array, "documents length"]  # each one's tokens, and then -1
    options: RowOptions


class Report(NamedTuple):
    """The host reads this after each pause of the loop."""

    iterations: Int[Any, "1"]
    live: Bool[Any, "batch"]
    steps: Int[Any, "batch"]
    found: Hypotheses


@functools.partial(jax.jit, static_argnames="length")
def unpack(prefilled: Any, spans: Spans, length: int) -> Any:
    """Gives each document a row of its own, with zeros after its end."""
    places = jnp.arange(length)

    def take(array: Array) -> Array:
        taken = array.at[spans.row[:, None], spans.start[:, None] + places].get(mode="clip")
        inside = (places < spans.length[:, None]).reshape(taken.shape[:2] + (1,) * (array.ndim - 2))
        return by_rows(jnp.where(inside, taken, 0))

    return jax.tree.map(take, prefilled)


@functools.partial(jax.jit, static_argnames=("strategy", "capacity"))
def start_rows(
    decoder: Decoder, documents: Documents, strategy: type[DecodingStrategy], capacity: int
) -> DecodeState:
    """Starts the search of each document."""
    prefilled, source, options = documents
    model = decoder.start(prefilled, source >= 0, options.shape.width, capacity)
    prompt = None
    if decoder.model.config.continues_input:  # its padding goes in front
        prompt = jax.vmap(jnp.roll)(source, (source < 0).sum(1))
    return jax.tree.map(by_rows, begin(model, source, options, strategy, prompt))


@functools.partial(jax.jit, static_argnames=("strategy", "capacity", "rows"))
def empty_state(
    decoder: Decoder, documents: Documents, strategy: type[DecodingStrategy], capacity: int, rows: int
) -> DecodeState:
    """Returns a batch of empty places for documents like these."""
    shapes = jax.eval_shape(lambda: start_rows(decoder, documents, strategy, capacity))
    return jax.tree.map(lambda one: by_rows(jnp.zeros((rows, *one.shape[1:]), one.dtype)), shapes)


@functools.partial(jax.jit, static_argnames=("strategy", "capacity"), donate_argnames="state")
def join(
    decoder: Decoder,
    state: DecodeState,
    places: Int[Array, "documents"],
    documents: Documents,
    strategy: type[DecodingStrategy],
    capacity: int,
) -> DecodeState:
    """Starts each document in its place of the batch. One whose place is past the end is dropped."""

    def put(whole: Array, new: Array) -> Array:
        if len(new) == 1:
            return jax.lax.dynamic_update_slice_in_dim(whole, new.astype(whole.dtype), places[0], 0)
        return by_rows(whole.at[places].set(new, mode="drop"))

    return jax.tree.map(put, state, start_rows(decoder, documents, strategy, capacity))


@functools.partial(jax.jit, static_argnames="draft_length", donate_argnames="state")
def advance(
    decoder: Decoder, state: DecodeState, wanted: Bool[Array, "batch"], limits: PauseAt, draft_length: int = 0
) -> tuple[DecodeState, Report]:
    state, iterations = run_steps(decoder, state, wanted, limits, draft_length)
    search = state.search
    return jax.tree.map(by_rows, state), Report(
        iterations[None], search.live, search.steps, search.finalize(state.options)
    )


@jax.jit
def select_rows(state: DecodeState, rows: Int[Array, "kept"]) -> DecodeState:
    """Returns a batch of these rows, which may repeat."""
    return jax.tree.map(lambda array: by_rows(jnp.take(array, rows, axis=0, mode="clip")), state)
