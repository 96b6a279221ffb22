"""Beam search as one compiled loop. It keeps, finishes and stops beams as transformers does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from t5x_ru.decoding.interface import Hypotheses, Stepper, empty_history, is_end, select
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.rules import apply_rules
from t5x_ru.decoding.sampling import perturb


class _State(NamedTuple):
    step: Int[Array, ""]
    history: Int[Array, "batch beams steps+1"]
    log_probabilities: Float[Array, "batch beams"]
    finished: Hypotheses
    searching: Bool[Array, "batch"]
    model: Any


def beam_search(
    stepper: Stepper, wanted: Bool[Array, "batch"], keys: Key[Array, "batch"], options: DecodingOptions
) -> Hypotheses:
    """The best `num_beams` sequences of each `wanted` row. `keys` matter only when sampling."""
    rows, beams = len(wanted), options.num_beams

    def advance(state: _State) -> _State:
        logits, model = stepper.step(state.model, state.history[..., state.step], state.step)
        scores = apply_rules(jax.nn.log_softmax(logits), state.history, state.step, options)
        totals, parents, tokens = continuations(scores + state.log_probabilities[..., None], state.step)
        length = state.step + 1
        history = select(state.history, parents).at[..., length].set(tokens)
        ends = is_end(tokens, options) | (length == options.steps)

        # Continuations past the first `beams` are spares, there to take the place of those that end.
        finishes = ends & (jnp.arange(ends.shape[1]) < beams) & state.searching[:, None]
        final_scores = jnp.where(finishes, totals / options.length_divisor(jnp.float32(length)), -jnp.inf)
        arrivals = Hypotheses(history[..., 1:], jnp.full(ends.shape, length), final_scores)
        finished = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), state.finished, arrivals)
        finished = select(finished, jax.lax.top_k(finished.scores, beams)[1])

        totals, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
        searching = state.searching & _worth_going_on(totals[:, 0], finished.scores[:, -1], length, options)
        model = stepper.reorder(model, select(parents, kept))
        return _State(length, select(history, kept), totals, finished, searching, model)

    def continuations(
        totals: Float[Array, "batch beams vocab"], step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch kept"], Int[Array, "batch kept"], Int[Array, "batch kept"]]:
        """Enough of the best (beam, token) pairs that `beams` go on even if every beam can end."""
        flat = totals.reshape(rows, -1)
        count = min((1 + len(options.eos_token_id)) * beams, flat.shape[1])
        _, best = jax.lax.top_k(perturb(flat, keys, step) if options.do_sample else flat, count)
        return select(flat, best), *jnp.divmod(best, totals.shape[2])

    history = empty_history(rows, options)
    nothing = jnp.full((rows, beams), -jnp.inf, jnp.float32)
    state = _State(
        jnp.int32(0),
        history,
        nothing.at[:, 0].set(0),  # the beams start alike, so only one may count
        Hypotheses(history[..., 1:], jnp.zeros((rows, beams), jnp.int32), nothing),
        wanted,
        stepper.start(beams, options.steps),
    )
    return jax.lax.while_loop(lambda state: state.searching.any(), advance, state).finished


def _worth_going_on(
    best_alive: Float[Array, "batch"],
    worst_finished: Float[Array, "batch"],
    length: Int[Array, ""],
    options: DecodingOptions,
) -> Bool[Array, "batch"]:
    """Whether a live beam may yet displace a finished one.

    Only "never" allows for the gain of growing longer, and so is exact. False judges a beam at its
    present length, and True stops once `num_beams` sequences have finished.
    """
    if options.early_stopping is True:
        return (best_alive > -jnp.inf) & (worst_finished == -jnp.inf)
    at_longest = options.early_stopping == "never" and options.length_penalty > 0
    return (
        best_alive / options.length_divisor(jnp.float32(options.steps if at_longest else length))
        > worst_finished
    )
