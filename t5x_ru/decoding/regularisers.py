"""Beam search for uniform information density (Meister et al., arXiv 2010.02650).

The objective is log p - the sum of weight x R. Each R is a function of the surprisals u_t = -log p(y_t),
kept as a running tally. To add one, list it here and give `DecodingOptions` its weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions

PerToken = Float[Array, "batch beams #vocab"]


class Step(NamedTuple):
    surprisal: PerToken
    least: PerToken  # of any token at this step
    previous: PerToken  # 0 before the first
    mean: PerToken  # of those before
    before: Int[Array, "batch 1 1"]  # their count


class Regulariser(NamedTuple):
    add: Callable[[PerToken, Step], PerToken]  # never lowers the tally
    averaged: bool = False  # R is the tally over the length


REGULARISERS = {
    "uid_greedy": Regulariser(lambda tally, u: tally + (u.surprisal - u.least) ** 2),
    "uid_variance": Regulariser(  # by Welford's update, which subtracts no large sums
        lambda tally, u: tally + (u.surprisal - u.mean) ** 2 * u.before / (u.before + 1), averaged=True
    ),
    "uid_local_consistency": Regulariser(
        lambda tally, u: tally + (u.surprisal - u.previous) ** 2, averaged=True
    ),
    "uid_max": Regulariser(lambda tally, u: jnp.maximum(tally, u.surprisal)),
    "uid_squared": Regulariser(lambda tally, u: tally + u.surprisal**2),
}


class Paths(NamedTuple):
    """Paths hold what decides each beam's objective.

    Without regularisers, that is its log-probability alone.
    """

    log_probability: Float[Array, "batch beams"]
    latest: Float[Array, "batch beams"] | None  # surprisal
    tallies: dict[str, Float[Array, "batch beams"]]

    @classmethod
    def start(cls, log_probability: Float[Array, "batch beams"], options: DecodingOptions) -> "Paths":
        zeros = jnp.zeros_like(log_probability)
        return cls(
            log_probability,
            zeros if options.regularisers else None,
            dict.fromkeys(options.regularisers, zeros),
        )

    def extended(self, scores: Float[Array, "batch beams vocab"], steps: Int[Array, "batch"]) -> "Paths":
        """Returns each beam with each token, as beams x vocab new beams."""
        paths = Paths(scores + self.log_probability[..., None], None, {})
        if self.latest is not None:
            step = steps[:, None, None]
            mean = _surprisal(self.log_probability[..., None]) / jnp.maximum(step, 1)
            least = _surprisal(scores.max(-1, keepdims=True))
            now = Step(_surprisal(scores), least, self.latest[..., None], mean, step)
            tallies = {
                name: REGULARISERS[name].add(tally[..., None], now) for name, tally in self.tallies.items()
            }
            paths = Paths(paths.log_probability, now.surprisal, tallies)
        return jax.tree.map(lambda array: jax.lax.collapse(array, 1), paths)

    def objective(self, length: Int[Array, "batch 1"], options: RowOptions) -> Float[Array, "batch beams"]:
        """Returns each beam's objective.

        At a greater length than the beams have, it is the most that they could still reach.
        """
        total = self.log_probability
        for name, weight in options.regularisers.items():
            total -= weight[:, None] * self.tallies[name] / (length if REGULARISERS[name].averaged else 1)
        return total


def _surprisal(log_probability: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the surprisal, or 0 for what is impossible, where an infinity would give NaN."""
    return jnp.where(log_probability > -jnp.inf, -log_probability, 0)
