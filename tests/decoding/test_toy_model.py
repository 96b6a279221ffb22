"""Searches over a table of next-token logits, where every answer can be worked out."""

import itertools

import entmax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from t5x_ru.decoding.interface import Hypotheses
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.search import PauseAt, begin, default_strategy, run_steps

END = 1


class Table:
    """Logits by row, step and last two tokens. Its state is each beam's token before the latest."""

    def __init__(self, logits):
        self.logits = jnp.asarray(logits)

    def step(self, earlier, tokens, steps):
        return self.logits[jnp.arange(len(tokens))[:, None], steps[:, None], earlier, tokens], tokens

    def reorder(self, earlier, parents):
        return jnp.take_along_axis(earlier, parents, axis=1)


def run(logits, options):
    seeds = np.asarray(jax.random.bits(jax.random.key(0), (len(logits), 2)))

    @jax.jit
    def search(logits):
        rows = len(logits)
        values, earlier = RowOptions.of([options] * rows, seeds), jnp.zeros((rows, options.width), int)
        values = jax.tree.map(jnp.asarray, values)
        state = begin(earlier, jnp.zeros((rows, 1), int), values, default_strategy(options))
        state, _ = run_steps(
            Table(logits), state, jnp.ones(rows, bool), PauseAt(options.steps, options.steps, 0)
        )
        tokens, *rest = state.search.finalize(values)
        return Hypotheses(tokens[..., : options.steps], *rest)

    return jax.device_get(search(logits))


@pytest.mark.parametrize(
    ("penalty", "normalization", "divisor"),
    [
        (0.0, "transformers", lambda length: 1),
        (1.0, "transformers", lambda length: length),
        (2.0, "transformers", lambda length: length**2),
        (0.6, "t5x", lambda length: ((5 + length) / 6) ** 0.6),
    ],
)
def test_an_exhaustive_beam_finds_the_brute_force_optimum(penalty, normalization, divisor):
    vocab, steps = 4, 4
    logits = np.float32(2 * np.random.default_rng(0).normal(size=(20, steps, vocab, vocab, vocab)))
    settings = {"length_penalty": penalty, "length_normalization": normalization, "early_stopping": "never"}
    found = run(logits, DecodingOptions(num_beams=vocab**steps, max_new_tokens=steps, **settings))
    every = itertools.product(range(vocab), repeat=steps)
    sequences = {tokens[: tokens.index(END) + 1] if END in tokens else tokens for tokens in every}
    for table, tokens, lengths, scores in zip(scipy.special.log_softmax(logits, -1), *found, strict=True):
        expected = {
            sequence: sum(table[(n, *(0, 0, *sequence)[n : n + 3])] for n in range(len(sequence)))
            / divisor(len(sequence))
            for sequence in sequences
        }
        ranked = sorted(expected, key=expected.get, reverse=True)[:5]
        assert [tuple(tokens[n, : lengths[n]]) for n in range(5)] == ranked
        assert scores[:5] == pytest.approx([expected[sequence] for sequence in ranked], abs=1e-5)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.7, 4, 1.0), (1.5, 0, 0.7), (2.0, 6, 0.8)]
)
def test_sampled_frequencies_match_the_filtered_distribution(temperature, top_k, top_p):
    vocab, rows = 8, 20
    logits = np.float32(np.random.default_rng(1).normal(size=vocab))
    scores = torch.tensor(logits[None])
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or vocab),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected = scores.double().softmax(-1)[0].numpy()

    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "eos_token_id": (vocab,)}
    options = DecodingOptions(do_sample=True, num_return_sequences=1000, max_new_tokens=2, **settings)
    tokens = run(np.broadcast_to(logits, (rows, 2, vocab, vocab, vocab)), options).tokens.reshape(-1, 2)
    # Pairs, so that a draw that depends on the one before would show.
    counts, pairs = np.bincount(tokens @ [vocab, 1], minlength=vocab**2), np.outer(expected, expected).ravel()
    assert not counts[pairs == 0].any()
    assert scipy.stats.chisquare(counts[pairs > 0], len(tokens) * pairs[pairs > 0]).pvalue > 0.001


# The paper's definitions, of the surprisals and of each step's least.
REGULARISERS = {
    "uid_greedy": lambda u, least: np.sum((u - least) ** 2),
    "uid_variance": lambda u, least: np.var(u),
    "uid_local_consistency": lambda u, least: np.mean(np.diff(u, prepend=0) ** 2),
    "uid_max": lambda u, least: np.max(u),
    "uid_squared": lambda u, least: np.sum(u**2),
}
VOCAB, STEPS = 3, 5
LOGITS = np.float32(1.5 * np.random.default_rng(2).normal(size=(30, STEPS, VOCAB, VOCAB, VOCAB)))


def objective(table, sequence, weights):
    steps = [table[(n, *(0, 0, *sequence)[n : n + 2])] for n in range(len(sequence))]
    u, least = -np.array([(step[token], step.max()) for step, token in zip(steps, sequence, strict=True)]).T
    return -u.sum() - sum(weight * REGULARISERS[name](u, least) for name, weight in weights.items())


def ranked_by_brute_force(table, weights, penalty):
    every = itertools.product(range(VOCAB), repeat=STEPS)
    sequences = {tokens[: tokens.index(END) + 1] if END in tokens else tokens for tokens in every}
    scored = [(objective(table, one, weights) / len(one) ** penalty, one) for one in sequences]
    return sorted((pair for pair in scored if pair[0] > -np.inf), reverse=True)


def assert_found(found, expected):
    for tokens, lengths, scores, ranked in zip(*found, expected, strict=True):
        assert [tuple(tokens[n, : lengths[n]]) for n in range(len(ranked))] == [one for _, one in ranked]
        assert scores[: len(ranked)] == pytest.approx([score for score, _ in ranked], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    ("weights", "penalty"),
    [*(({name: 1.5}, 0.0) for name in REGULARISERS), ({"uid_greedy": 0.5, "uid_variance": 2}, 1.0)],
    ids=str,
)
def test_a_regularised_beam_finds_the_brute_force_optimum(weights, penalty):
    tables = scipy.special.log_softmax(np.float64(LOGITS), -1)
    settings = {"max_new_tokens": STEPS, "length_penalty": penalty, "early_stopping": "never"}
    expected, plain = (
        [ranked_by_brute_force(table, own, penalty)[:5] for table in tables] for own in (weights, {})
    )
    assert [[one for _, one in row] for row in expected] != [[one for _, one in row] for row in plain]
    assert_found(run(LOGITS, DecodingOptions(num_beams=128, **settings, **weights)), expected)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_narrow_beam_prunes_by_the_regularised_objective_and_stops_no_sooner_than_it_may(beams):
    weights, expected = {"uid_variance": 4.0, "uid_local_consistency": 2.0}, []
    for table in scipy.special.log_softmax(np.float64(LOGITS), -1):
        alive, finished = [()], []
        for length in range(1, STEPS + 1):
            grown = [(*one, token) for one in alive for token in range(VOCAB)]
            grown = sorted(((objective(table, one, weights), one) for one in grown), reverse=True)
            finished += [pair for pair in grown[:beams] if pair[1][-1] == END or length == STEPS]
            alive = [one for _, one in grown if one[-1] != END][:beams]
        expected.append(sorted(finished, reverse=True)[:beams])
    settings = {"max_new_tokens": STEPS, "length_penalty": 0.0, "early_stopping": "never"}
    assert_found(run(LOGITS, DecodingOptions(num_beams=beams, **settings, **weights)), expected)


def test_weight_0_is_plain_beam_search():
    plain, *others = (
        run(
            LOGITS,
            DecodingOptions(
                num_beams=2,
                max_new_tokens=STEPS,
                **dict.fromkeys(REGULARISERS if weight is not None else (), weight),
            ),
        )
        for weight in (None, 0, 1e-30)  # the last takes the regularised path
    )
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, plain, other)


def test_entmax_search_finds_just_the_sequences_that_have_a_probability():
    tables = entmax.sparsemax(torch.tensor(LOGITS).double()).log().numpy()
    with np.errstate(invalid="ignore"):
        expected = [ranked_by_brute_force(table, {}, 0) for table in tables]
    settings = {"max_new_tokens": STEPS, "length_penalty": 0.0, "early_stopping": "never"}
    found = run(LOGITS, DecodingOptions(num_beams=64, entmax_alpha=2, **settings))
    assert np.isfinite(found.scores).sum(1).tolist() == [*map(len, expected)]
    assert_found(found, [row[:3] for row in expected])


@pytest.mark.parametrize("beams", [1, 2])
def test_entmax_still_writes_when_all_its_tokens_are_banned(beams):
    logits = np.broadcast_to(np.float32([0, 9, 2]), LOGITS[:1].shape)
    found = run(
        logits, DecodingOptions(num_beams=beams, entmax_alpha=1.5, min_new_tokens=2, max_new_tokens=STEPS)
    )
    assert found.tokens[0, 0, :3].tolist() == [2, 2, END] and found.scores[0, 0] == 0


def test_entmax_sampling_draws_by_entmax():
    logits = np.float32(2 * np.random.default_rng(1).normal(size=8))
    expected = entmax.entmax15(torch.tensor(logits).double()).numpy()
    options = DecodingOptions(do_sample=True, num_return_sequences=1000, max_new_tokens=1, entmax_alpha=1.5)
    counts = np.bincount(run(np.broadcast_to(logits, (10, 1, 8, 8, 8)), options).tokens.ravel(), minlength=8)
    assert (expected == 0).any() and not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], 10_000 * expected[expected > 0]).pvalue > 0.001
