"""ROUGE, BLEU and chrF for text in any script, from 0 to 100."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import sacrebleu

from t5x_ru.evaluation.bootstrap import SufficientStatistics, mean_of
from t5x_ru.evaluation.character_ngrams import count_character_ngrams
from t5x_ru.evaluation.gazeta import gazeta_statistics
from t5x_ru.evaluation.rouge import ROUGE, Sentences
from t5x_ru.text.sentences import split_sentences
from t5x_ru.text.stems import stems_of
from t5x_ru.text.words import without_marks, words_of

ROUGE_NAMES = tuple(ROUGE)
METRIC_NAMES = (
    *ROUGE_NAMES,
    *(f"{name}_stemmed" for name in ROUGE_NAMES[:3]),
    "bleu",
    "chrf",
    *(f"gazeta_{name}" for name in (*ROUGE_NAMES[:3], "bleu", "chrf")),
)
References = Sequence[Sequence[str]]  # one or more for each example


def rouge(targets: Sequence[str | Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Returns mean F-measures, without stemming. The signature is that of a seqio metric function."""
    found = _rouge(*_prepared(targets, predictions), ROUGE_NAMES, words_of)
    return {name: metric.score for name, metric in found.items()}


def sufficient_statistics(
    targets: Sequence[str | Sequence[str]], predictions: Sequence[str]
) -> dict[str, SufficientStatistics]:
    """Returns the standard metrics, stemmed ROUGE, and the metrics of the Gazeta protocol.

    An example's target is one reference or several.
    """
    references, predictions = _prepared(targets, predictions)
    stemmed = _rouge(references, predictions, ROUGE_NAMES[:3], stems_of)
    return {
        **_rouge(references, predictions, ROUGE_NAMES, words_of),
        **{f"{name}_stemmed": metric for name, metric in stemmed.items()},
        "bleu": _bleu(references, predictions),
        "chrf": _chrf(references, predictions),
        **gazeta_statistics(predictions, references),
    }


def _prepared(
    targets: Sequence[str | Sequence[str]], predictions: Sequence[str]
) -> tuple[References, list[str]]:
    """Lists each example's references, and removes the marks that must not change a score."""
    references = [[*map(without_marks, [one] if isinstance(one, str) else one)] for one in targets]
    return references, [*map(without_marks, predictions)]


def _rouge(
    references: References,
    predictions: Sequence[str],
    names: Sequence[str],
    split: Callable[[str], list[str]],
) -> dict[str, SufficientStatistics]:
    """Scores as rouge-score does, against the reference that is best for each measure."""

    def parse(text: str) -> Sentences:
        return [*map(split, split_sentences(text) if "rougeLsum" in names else [text])]

    pairs = [([*map(parse, own)], parse(one)) for own, one in zip(references, predictions, strict=True)]
    return {
        name: mean_of([max(ROUGE[name](reference, one) for reference in own) for own, one in pairs])
        for name in names
    }


def _bleu(references: References, predictions: Sequence[str]) -> SufficientStatistics:
    """Collects BLEU's statistics, by the two methods that sacreBLEU's own significance tests use."""
    metric = sacrebleu.BLEU(force=True)
    columns = list(itertools.zip_longest(*references))  # with None where an example has fewer
    counts = np.array(metric._extract_corpus_statistics(predictions, columns))
    return SufficientStatistics(counts, lambda sums: metric._compute_score_from_stats(sums.tolist()).score)


def _chrf(references: References, predictions: Sequence[str]) -> SufficientStatistics:
    """Collects chrF's statistics as sacreBLEU does, against each example's best reference."""
    score, best = sacrebleu.CHRF()._compute_f_score, []
    for counts in count_character_ngrams(predictions, references):
        counts[..., 0] *= counts[..., 1] > 0  # an order that the reference is too short for does not count
        best.append(max(counts.reshape(len(counts), -1).tolist(), key=score))
    return SufficientStatistics(np.array(best), lambda sums: score(sums.tolist()))
