"""Greedy search and sampling: sequences that grow on their own, a token a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from t5x_ru.decoding.interface import Hypotheses, Stepper, empty_history, is_end, select
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.rules import apply_rules


class _State(NamedTuple):
    step: Int[Array, ""]
    history: Int[Array, "batch samples steps+1"]
    log_probabilities: Float[Array, "batch samples"]
    growing: Bool[Array, "batch samples"]
    model: Any


def perturb(
    scores: Float[Array, "batch *choices"], keys: Key[Array, "batch"], step: Int[Array, ""]
) -> Float[Array, "batch *choices"]:
    """Adds Gumbel noise, so that the largest values are a draw without replacement from softmax(scores)."""
    return scores + jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, step), scores.shape[1:]))(
        keys
    )


def sample(
    stepper: Stepper, wanted: Bool[Array, "batch"], keys: Key[Array, "batch"], options: DecodingOptions
) -> Hypotheses:
    """Writes `options.width` sequences for each `wanted` row. Scores are the model's own, before any rule."""

    def advance(state: _State) -> _State:
        latest = jnp.maximum(state.history[..., state.step], 0)
        logits, model = stepper.step(state.model, latest, state.step)
        scores = apply_rules(logits, state.history, state.step, options)
        tokens = (perturb(scores, keys, state.step) if options.do_sample else scores).argmax(-1)
        gains = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, -1)
        return _State(
            state.step + 1,
            state.history.at[..., state.step + 1].set(jnp.where(state.growing, tokens, -1)),
            state.log_probabilities + jnp.where(state.growing, gains, 0),
            state.growing & ~is_end(tokens, options),
            model,
        )

    shape = (len(wanted), options.width)
    state = _State(
        jnp.int32(0),
        empty_history(len(wanted), options),
        jnp.zeros(shape),
        jnp.broadcast_to(wanted[:, None], shape),
        stepper.start(options.width, options.steps),
    )
    state = jax.lax.while_loop(
        lambda state: state.growing.any() & (state.step < options.steps), advance, state
    )
    tokens = state.history[..., 1:]
    lengths = (tokens >= 0).sum(-1)
    scores = state.log_probabilities / options.length_divisor(jnp.maximum(lengths, 1).astype(jnp.float32))
    return select(Hypotheses(tokens, lengths, scores), jnp.argsort(-scores))
