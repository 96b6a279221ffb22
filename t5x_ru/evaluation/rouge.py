"""ROUGE's F-measures (Lin, 2004) of one prediction against one reference, as rouge-score computes them."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

from t5x_ru.evaluation.subsequences import common_subsequence, subsequence_lengths
from t5x_ru.text.words import ngrams

Sentences = list[list[str]]


def rouge_n(reference: Sentences, prediction: Sentences, n: int) -> float:
    theirs, ours = (ngrams(_words(one), n) for one in (reference, prediction))
    return _f_measure(_shared(theirs, ours), theirs, ours)


def rouge_l(reference: Sentences, prediction: Sentences) -> float:
    theirs, ours = _words(reference), _words(prediction)
    return _f_measure(subsequence_lengths(theirs, ours)(len(theirs), len(ours)), theirs, ours)


def rouge_lsum(reference: Sentences, prediction: Sentences) -> float:
    """Each reference sentence counts the union of its subsequences in common with the predicted ones."""
    found = [
        sentence[place]
        for sentence in reference
        for place in {place for other in prediction for place in common_subsequence(sentence, other, True)}
    ]
    return _f_measure(_shared(found, ours := _words(prediction)), _words(reference), ours)


ROUGE: dict[str, Callable[[Sentences, Sentences], float]] = {
    "rouge1": functools.partial(rouge_n, n=1),
    "rouge2": functools.partial(rouge_n, n=2),
    "rougeL": rouge_l,
    "rougeLsum": rouge_lsum,
}


def _words(sentences: Sentences) -> list[str]:
    return [*itertools.chain(*sentences)]


def _shared(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    return (collections.Counter(first) & collections.Counter(second)).total()


def _f_measure(shared: int, reference: Sequence[Hashable], prediction: Sequence[Hashable]) -> float:
    return 2 * shared / (len(reference) + len(prediction)) if shared else 0.0
