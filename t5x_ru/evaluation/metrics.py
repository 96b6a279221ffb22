"""ROUGE, BLEU and chrF for text in any script, from 0 to 100."""

import types
from collections.abc import Callable, Sequence

import numpy as np
import sacrebleu
from rouge_score import rouge_scorer

from t5x_ru.evaluation.bootstrap import Tally, mean_of
from t5x_ru.evaluation.gazeta import gazeta_tallies
from t5x_ru.text.analysis import stems_of
from t5x_ru.text.sentences import split_sentences
from t5x_ru.text.words import words_of

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


def rouge(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Mean F-measures, without stemming. The signature is that of a seqio metric function."""
    return {name: tally.score for name, tally in _rouge(targets, predictions, ROUGE_NAMES, words_of).items()}


def tallies(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, Tally]:
    """The standard metrics, stemmed ROUGE, and the metrics of the Gazeta protocol."""
    stemmed = _rouge(targets, predictions, ROUGE_NAMES[:3], stems_of)
    return {
        **_rouge(targets, predictions, ROUGE_NAMES, words_of),
        **{f"{name}_stemmed": tally for name, tally in stemmed.items()},
        "bleu": _of_corpus(sacrebleu.BLEU(force=True), targets, predictions),
        "chrf": _of_corpus(sacrebleu.CHRF(), targets, predictions),
        **gazeta_tallies(predictions, targets),
    }


def _rouge(
    targets: Sequence[str],
    predictions: Sequence[str],
    names: Sequence[str],
    split: Callable[[str], list[str]],
) -> dict[str, Tally]:
    # rouge-score's own tokenizer keeps only a-z and 0-9.
    scorer = rouge_scorer.RougeScorer(names, tokenizer=types.SimpleNamespace(tokenize=split))
    scores = [
        scorer.score("\n".join(split_sentences(target)), "\n".join(split_sentences(prediction)))
        for target, prediction in zip(targets, predictions, strict=True)
    ]
    return {name: mean_of([score[name].fmeasure for score in scores]) for name in names}


def _of_corpus(
    metric: sacrebleu.metrics.base.Metric, targets: Sequence[str], predictions: Sequence[str]
) -> Tally:
    """By the two methods that sacreBLEU's own significance tests use."""
    counts = np.array(metric._extract_corpus_statistics(predictions, [targets]))
    return Tally(counts, lambda sums: metric._compute_score_from_stats(sums.tolist()).score)
