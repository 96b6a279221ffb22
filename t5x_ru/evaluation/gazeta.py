"""The protocol behind the published scores on the Gazeta data set.

Its ROUGE is that of `rouge==0.3.2`, which differs from the standard one: punctuation counts as
words, n-grams are sets, every full stop ends a sentence, and ROUGE-L weighs with beta = P/R.
"""

import collections
import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import razdel
from jaxtyping import Int

from t5x_ru.evaluation.bootstrap import SufficientStatistics, mean_of
from t5x_ru.evaluation.character_ngrams import count_character_ngrams
from t5x_ru.evaluation.subsequences import common_subsequence
from t5x_ru.text.words import ngrams

Sentences = list[list[str]]


def prepare(text: str) -> str:
    return " ".join(token.text for token in razdel.tokenize(text)).lower()


def gazeta_statistics(
    predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, SufficientStatistics]:
    """Scores an empty prediction 0, where the original script skips it.

    BLEU takes all of an example's references. The other metrics' packages take one, so the best counts.
    """
    texts = [(prepare(p), [*map(prepare, own)]) for p, own in zip(predictions, references, strict=True)]
    parsed = [(_sentences(p), [*map(_sentences, own)]) for p, own in texts]
    counts = [_bleu_counts(p.split(), [r.split() for r in own]) for p, own in texts]
    return {
        "gazeta_rouge1": mean_of([max(_rouge_n(p, r, n=1) for r in own) for p, own in parsed]),
        "gazeta_rouge2": mean_of([max(_rouge_n(p, r, n=2) for r in own) for p, own in parsed]),
        "gazeta_rougeL": mean_of([max(_rouge_l(p, r) for r in own) for p, own in parsed]),
        "gazeta_bleu": SufficientStatistics(np.array(counts), _bleu),
        "gazeta_chrf": mean_of([*map(_chrf, count_character_ngrams(*zip(*texts, strict=True)))]),
    }


def _chrf(counts: Int[np.ndarray, "references orders 3"]) -> float:
    """Returns the best of NLTK's `sentence_chrf` with beta 1: the mean F-score of the orders."""
    return float((2 * counts[..., 2] / np.maximum(counts[..., :2].sum(-1), 1)).mean(1).max())


def _bleu_counts(prediction: list[str], references: list[list[str]]) -> list[int]:
    shared, written = [], []
    for n in range(1, 5):
        ours = collections.Counter(ngrams(prediction, n))
        most = functools.reduce(operator.or_, (collections.Counter(ngrams(one, n)) for one in references))
        shared.append((ours & most).total())
        written.append(max(ours.total(), 1))
    nearest = min(map(len, references), key=lambda length: (abs(length - len(prediction)), length))
    return [*shared, *written, nearest, len(prediction)]


def _bleu(sums: Int[np.ndarray, "10"]) -> float:
    """Computes BLEU as NLTK's `corpus_bleu` does."""
    reference, prediction = sums[8:].tolist()
    brevity = math.exp(min(1 - reference / prediction, 0)) if prediction else 0
    return 100 * brevity * float(np.prod(sums[:4] / sums[4:8])) ** 0.25


def _sentences(text: str) -> Sentences:
    # The gap between two full stops counts as a sentence of one empty word.
    return [part.split() or [""] for part in text.split(".") if part]


def _ngrams(sentences: Sentences, n: int) -> set[tuple[str, ...]]:
    return set(ngrams([word for sentence in sentences for word in sentence], n))


def _rouge_n(prediction: Sentences, reference: Sentences, n: int) -> float:
    ours, theirs = _ngrams(prediction, n), _ngrams(reference, n)
    shared = len(ours & theirs)
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def _rouge_l(prediction: Sentences, reference: Sentences) -> float:
    shared = len({r[place] for r in reference for p in prediction for place in common_subsequence(r, p)})
    if not shared:
        return 0.0
    precision, recall = shared / len(_ngrams(prediction, 1)), shared / len(_ngrams(reference, 1))
    beta_squared = (precision / recall) ** 2
    return (1 + beta_squared) * precision * recall / (recall + beta_squared * precision)
