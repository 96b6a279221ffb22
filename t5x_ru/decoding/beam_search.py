"""Beam search. It keeps, finishes and stops beams as transformers does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_ru.decoding.interface import (
    History,
    Hypotheses,
    Prompt,
    StepDecoder,
    empty_history,
    is_end,
    latest_tokens,
    select,
    with_tokens,
)
from t5x_ru.decoding.logits_processors import apply_rules, narrow_for_sampling
from t5x_ru.decoding.regularisers import Paths
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.sampling import perturb
from t5x_ru.decoding.top_k import top_k


class Beams(NamedTuple):
    history: History
    paths: Paths
    finished: Hypotheses
    live: Bool[Array, "batch"]
    steps: Int[Array, "batch"]

    @classmethod
    def init(cls, prompt: Prompt, options: RowOptions) -> "Beams":
        history = empty_history(prompt, options)
        nothing = jnp.full(history.shape[:2], -jnp.inf, jnp.float32)
        finished = Hypotheses(
            history[..., -options.shape.steps :], jnp.zeros(nothing.shape, jnp.int32), nothing
        )
        paths = Paths.start(
            nothing.at[:, 0].set(0), options.shape
        )  # the beams start alike, so only one counts
        return cls(history, paths, finished, jnp.ones(len(prompt), bool), 0 * options.steps)

    def step(self, decoder: StepDecoder, model: Any, options: RowOptions) -> tuple["Beams", Any]:
        beams, steps, length = options.shape.num_beams, self.steps, self.steps[:, None] + 1
        logits, model = decoder.step(model, latest_tokens(self.history, steps, options), steps)
        scores = apply_rules(jax.nn.log_softmax(logits), self.history, steps[:, None], options)
        scores = narrow_for_sampling(scores, options) if options.shape.do_sample else scores
        paths, parents, tokens = self._continuations(scores, options)
        totals = paths.objective(length, options)
        history = with_tokens(select(self.history, parents), tokens, steps, options)
        ends = is_end(tokens, options) | (length == options.steps[:, None])

        # Continuations past the first `beams` are spares, there to take the place of those that end.
        finishes = ends & (jnp.arange(ends.shape[1]) < beams) & self.live[:, None]
        final_scores = jnp.where(finishes, totals / options.length_divisor(length), -jnp.inf)
        arrivals = Hypotheses(
            history[..., -options.shape.steps :], jnp.broadcast_to(length, ends.shape), final_scores
        )
        finished = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), self.finished, arrivals)
        finished = select(finished, jax.lax.top_k(finished.scores, beams)[1])

        _, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
        paths = select(paths._replace(log_probability=jnp.where(ends, -jnp.inf, paths.log_probability)), kept)
        live = self.live & _worth_going_on(paths, finished.scores[:, -1], length, options)
        model = decoder.reorder(model, select(parents, kept))
        return Beams(select(history, kept), paths, finished, live, steps + self.live), model

    def finalize(self, options: RowOptions) -> Hypotheses:
        return self.finished

    @jax.named_scope("continuations")
    def _continuations(
        self, scores: Float[Array, "batch beams vocab"], options: RowOptions
    ) -> tuple[Paths, Int[Array, "batch kept"], Int[Array, "batch kept"]]:
        """Returns enough of the best (beam, token) pairs that all the beams go on even if every beam can
        end.
        """
        paths = self.paths.extended(scores, self.steps)
        totals = paths.objective(self.steps[:, None] + 1, options)
        count = min((1 + len(options.shape.eos_token_id)) * options.shape.num_beams, totals.shape[1])
        _, best = top_k(
            perturb(totals, options.seeds, self.steps) if options.shape.do_sample else totals, count
        )
        return select(paths, best), *jnp.divmod(best, scores.shape[2])


def _worth_going_on(
    alive: Paths, worst_finished: Float[Array, "batch"], length: Int[Array, "batch 1"], options: RowOptions
) -> Bool[Array, "batch"]:
    """Tells whether a live beam may yet displace a finished one.

    Only "never" allows for the gain of growing longer, and so is exact. False judges a beam at its
    present length, and True stops once `num_beams` sequences have finished.
    """
    stopping, longest = options.shape.early_stopping, options.steps[:, None]
    best = alive.objective(longest if stopping == "never" else length, options).max(axis=1)
    if stopping is True:
        return (best > -jnp.inf) & (worst_finished == -jnp.inf)
    at_longest = (stopping == "never") & (options.length_penalty[:, None] > 0)
    return best / options.length_divisor(jnp.where(at_longest, longest, length))[:, 0] > worst_finished
