"""Searches over a table of next-token logits, where every answer can be worked out."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.search import begin, proceed

END = 1


class Table:
    """Logits by row, step and last two tokens. Its state is each beam's token before the latest."""

    def __init__(self, logits):
        self.logits = jnp.asarray(logits)

    def step(self, earlier, tokens, step):
        return self.logits[jnp.arange(len(tokens))[:, None], step, earlier, tokens], tokens

    def reorder(self, earlier, parents):
        return jnp.take_along_axis(earlier, parents, axis=1)


def run(logits, options):
    @jax.jit
    def search(logits):
        rows = len(logits)
        seeds, earlier = jax.random.bits(jax.random.key(0), (rows, 2)), jnp.zeros((rows, options.width), int)
        standing = proceed(
            Table(logits), begin(earlier, jnp.ones(rows, bool), seeds, options), options, options.steps
        )
        return standing.search.results(options)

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
