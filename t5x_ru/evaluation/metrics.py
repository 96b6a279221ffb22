"""ROUGE, BLEU and chrF for text in any script, from 0 to 100."""

import itertools
import types
from collections.abc import Callable, Sequence

import numpy as np
import sacrebleu
from rouge_score import rouge_scorer

from t5x_ru.evaluation.bootstrap import SufficientStatistics, mean_of
from t5x_ru.evaluation.gazeta import gazeta_statistics
from t5x_ru.text.sentences import split_sentences
from t5x_ru.text.stems import stems_of
from t5x_ru.text.words import without_marks, words_of

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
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
        "bleu": _of_corpus(sacrebleu.BLEU(force=True), references, predictions),
        "chrf": _of_corpus(sacrebleu.CHRF(), references, predictions),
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
    def by_sentence(text: str) -> str:
        return "\n".join(split_sentences(text)) if "rougeLsum" in names else text

    # rouge-score's own tokenizer keeps only a-z and 0-9.
    scorer = rouge_scorer.RougeScorer(names, tokenizer=types.SimpleNamespace(tokenize=split))
    scores = [
        scorer.score_multi([*map(by_sentence, own)], by_sentence(prediction))
        for own, prediction in zip(references, predictions, strict=True)
    ]
    return {name: mean_of([score[name].fmeasure for score in scores]) for name in names}


def _of_corpus(
    metric: sacrebleu.metrics.base.Metric, references: References, predictions: Sequence[str]
) -> SufficientStatistics:
    """Collects a corpus metric's statistics, by the two methods that sacreBLEU's own significance tests
    use.
    """
    columns = list(itertools.zip_longest(*references))  # with None where an example has fewer
    counts = np.array(metric._extract_corpus_statistics(predictions, columns))
    return SufficientStatistics(counts, lambda sums: metric._compute_score_from_stats(sums.tolist()).score)
