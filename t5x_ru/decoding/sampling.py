"""Greedy search and sampling: sequences that grow on their own, by a token a step or by a verified draft."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_ru.decoding.interface import (
    DraftDecoder,
    History,
    Hypotheses,
    Prompt,
    StepDecoder,
    empty_history,
    is_end,
    latest_tokens,
    place_of,
    select,
    with_tokens,
)
from t5x_ru.decoding.logits_processors import apply_rules, narrow_for_sampling
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.top_k import top_k


def perturb(
    scores: Float[Array, "batch *choices"], seeds: UInt32[Array, "batch 2"], steps: Int[Array, "batch"]
) -> Float[Array, "batch *choices"]:
    """Adds Gumbel noise, so that the largest values are a draw without replacement from softmax(scores).

    The noise depends only on a row's seed and step.
    """
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    noise = jax.vmap(lambda key, step: jax.random.gumbel(jax.random.fold_in(key, step), scores.shape[1:]))
    return scores + noise(keys, steps)


class Samples(NamedTuple):
    """This strategy grows independent sequences. Under softmax, their scores are from before any rule."""

    history: History
    log_probabilities: Float[Array, "batch samples"]
    growing: Bool[Array, "batch samples"]
    steps: Int[Array, "batch"]

    @classmethod
    def init(cls, prompt: Prompt, options: RowOptions) -> "Samples":
        shape = len(prompt), options.shape.width
        return cls(empty_history(prompt, options), jnp.zeros(shape), jnp.ones(shape, bool), 0 * options.steps)

    @property
    def live(self) -> Bool[Array, "batch"]:
        return self.growing.any(axis=1)

    def step(self, decoder: StepDecoder, model: Any, options: RowOptions) -> tuple["Samples", Any]:
        logits, model = decoder.step(model, latest_tokens(self.history, self.steps, options), self.steps)
        tokens, gains = _choose(logits, self.history, self.steps, options)
        return Samples(
            with_tokens(self.history, jnp.where(self.growing, tokens, -1), self.steps, options),
            self.log_probabilities + jnp.where(self.growing, gains, 0),
            self.growing & ~is_end(tokens, options) & (self.steps + 1 < options.steps)[:, None],
            self.steps + self.live,
        ), model

    def verify(
        self, decoder: DraftDecoder, model: Any, draft: Int[Array, "batch length"], options: RowOptions
    ) -> tuple["Samples", Any]:
        """Writes as much of each row's draft as `step` would have, and one token more.

        A row has one sequence. Each token is chosen as it is without a draft, from the same noise.
        """
        rows, count = len(draft), draft.shape[1] + 1
        read = jnp.concatenate([latest_tokens(self.history, self.steps, options), draft], axis=1)
        logits, model = decoder.verify(model, read, self.steps)

        # Each position becomes a row of its own, whose history has the draft up to there.
        ahead, steps = jnp.arange(count), self.steps[:, None] + jnp.arange(count)
        offsets = (
            jnp.arange(self.history.shape[2]) - place_of(self.steps, self.history, options)[:, None, None]
        )

        def extended(tokens: Int[Array, "batch length"], counts: Int[Array, "#batch beams"]) -> History:
            new = jnp.take_along_axis(tokens[:, None], offsets, axis=2, mode="clip")
            return jnp.where((offsets >= 0) & (offsets < counts[..., None]), new, self.history)

        logits, histories = (
            jax.lax.collapse(part, 0, 2)[:, None] for part in (logits, extended(draft, ahead[None]))
        )
        tokens, gains = (
            part.reshape(rows, count)
            for part in _choose(logits, histories, steps.ravel(), options.repeated(count))
        )

        ends = is_end(tokens, options) | (steps + 1 >= options.steps[:, None])
        agrees = (tokens[:, :-1] == draft) & ~ends[:, :-1]
        taken = jnp.concatenate([self.growing, agrees], axis=1).cumprod(axis=1) > 0
        return Samples(
            extended(tokens, taken.sum(1, keepdims=True)),
            sum(jnp.where(taken, gains, 0).T[..., None], self.log_probabilities),  # in the order of steps
            self.growing & ~(taken & ends).any(1, keepdims=True),
            self.steps + taken.sum(1),
        ), model

    def finalize(self, options: RowOptions) -> Hypotheses:
        tokens = self.history[..., -options.shape.steps :]
        lengths = (tokens >= 0).sum(-1)
        scores = self.log_probabilities / options.length_divisor(jnp.maximum(lengths, 1))
        return select(Hypotheses(tokens, lengths, scores), jnp.argsort(-scores))


def _choose(
    logits: Float[Array, "batch samples vocab"],
    history: History,
    steps: Int[Array, "batch"],
    options: RowOptions,
) -> tuple[Int[Array, "batch samples"], Float[Array, "batch samples"]]:
    """Returns each sequence's next token, and its log-probability."""
    scores = allowed = apply_rules(logits, history, steps[:, None], options)
    if options.shape.do_sample:
        scores = perturb(narrow_for_sampling(allowed, options), options.seeds, steps)
    tokens = top_k(jax.lax.collapse(scores, 0, 2), 1)[1].reshape(logits.shape[:2])
    # Before the rules, a sparse model might give 0 to every token that they allow.
    own = allowed if options.shape.is_sparse else logits
    return tokens, jnp.take_along_axis(own, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(own, -1)
