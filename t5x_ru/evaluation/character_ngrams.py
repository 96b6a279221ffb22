"""Counts the character n-grams that texts share, for chrF. Many pairs are counted at once, by sorting."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

ORDERS = 6
_PAIRS_AT_ONCE = 64  # so that the arrays stay in the processor's cache


def count_character_ngrams(
    predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> list[Int[np.ndarray, "references orders 3"]]:
    """Counts the n-grams of each prediction, those of each of its references, and those that the two share.

    White space is left out.
    """
    pairs = [(one, reference) for one, own in zip(predictions, references, strict=True) for reference in own]
    counts = [_count(pairs[start : start + _PAIRS_AT_ONCE]) for start in range(0, len(pairs), _PAIRS_AT_ONCE)]
    return np.split(np.concatenate(counts), np.cumsum([*map(len, references)])[:-1]) if counts else []


def _count(pairs: Sequence[tuple[str, str]]) -> Int[np.ndarray, "pairs orders 3"]:
    texts = ["".join(text.split()) for text in itertools.chain(*pairs)]
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    lengths = np.array([*map(len, texts)])
    text = np.repeat(np.arange(len(texts)), lengths)
    places, ends = np.arange(len(text)), lengths.cumsum()[text]
    # Two n-grams get the same number if they are equal and in the same pair. Each order extends the last.
    numbers, pair_of, shared = text // 2, np.arange(len(pairs)), []
    for order in range(ORDERS):
        fits = places + order < ends[places]
        places = places[fits]
        keys, numbers = np.unique(numbers[fits] << 21 | characters[places + order], return_inverse=True)
        pair_of = pair_of[keys >> 21]
        both = np.bincount(2 * numbers + text[places] % 2, minlength=2 * len(keys)).reshape(-1, 2).min(1)
        shared.append(np.bincount(pair_of, both, len(pairs)).astype(int))
        places, numbers = places[both[numbers] > 0], numbers[both[numbers] > 0]
    totals = np.maximum(lengths.reshape(-1, 1, 2) - np.arange(ORDERS)[:, None], 0)
    return np.concatenate([totals, np.array(shared).T[..., None]], axis=2)
