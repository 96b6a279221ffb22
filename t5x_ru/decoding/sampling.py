"""Greedy search and sampling: sequences that grow on their own, a token a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from t5x_ru.decoding.interface import Hypotheses, Stepper, empty_history, is_end, select
from t5x_ru.decoding.largest import top_k
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.rules import apply_rules


def perturb(
    scores: Float[Array, "batch *choices"], seeds: UInt32[Array, "batch 2"], step: Int[Array, ""]
) -> Float[Array, "batch *choices"]:
    """Adds Gumbel noise, so that the largest values are a draw without replacement from softmax(scores)."""
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    noise = jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, step), scores.shape[1:]))
    return scores + noise(keys)


class Samples(NamedTuple):
    """`options.width` sequences for each document. Scores are the model's own, before any rule."""

    history: Int[Array, "batch samples steps+1"]
    log_probabilities: Float[Array, "batch samples"]
    growing: Bool[Array, "batch samples"]
    seeds: UInt32[Array, "batch 2"]

    @classmethod
    def start(
        cls, wanted: Bool[Array, "batch"], seeds: UInt32[Array, "batch 2"], options: DecodingOptions
    ) -> "Samples":
        growing = jnp.broadcast_to(wanted[:, None], (len(wanted), options.width))
        return cls(empty_history(len(wanted), options), jnp.zeros(growing.shape), growing, seeds)

    @property
    def live(self) -> Bool[Array, "batch"]:
        return self.growing.any(axis=1)

    def advance(
        self, stepper: Stepper, model: Any, step: Int[Array, ""], options: DecodingOptions
    ) -> tuple["Samples", Any]:
        logits, model = stepper.step(model, jnp.maximum(self.history[..., step], 0), step)
        scores = apply_rules(logits, self.history, step, options)
        scores = perturb(scores, self.seeds, step) if options.do_sample else scores
        tokens = top_k(jax.lax.collapse(scores, 0, 2), 1)[1].reshape(self.growing.shape)
        gains = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(logits, -1)
        return Samples(
            self.history.at[..., step + 1].set(jnp.where(self.growing, tokens, -1)),
            self.log_probabilities + jnp.where(self.growing, gains, 0),
            self.growing & ~is_end(tokens, options),
            self.seeds,
        ), model

    def results(self, options: DecodingOptions) -> Hypotheses:
        tokens = self.history[..., 1:]
        lengths = (tokens >= 0).sum(-1)
        scores = self.log_probabilities / options.length_divisor(jnp.maximum(lengths, 1).astype(jnp.float32))
        return select(Hypotheses(tokens, lengths, scores), jnp.argsort(-scores))
