"""ROUGE, BLEU and chrF for text in any script, from 0 to 100."""

import logging
import re
import unicodedata
from collections.abc import Sequence

import sacrebleu
from rouge_score import rouge_scorer

from t5x_ru.errors import UserError
from t5x_ru.evaluation.gazeta import gazeta_scores
from t5x_ru.text.sentences import split_sentences

log = logging.getLogger(__name__)

ROUGE_NAMES = ("rouge1", "rouge2", "rougeL", "rougeLsum")


class _Words:
    """Runs of letters and digits. rouge-score's own tokenizer keeps only a-z and 0-9."""

    def tokenize(self, text: str) -> list[str]:
        # A stress accent would otherwise split its word in two.
        plain = unicodedata.normalize("NFC", text).replace("\u0301", "")
        return re.findall(r"[^\W_]+", plain.casefold())


def rouge(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Mean F-measures, without stemming. The signature is that of a seqio metric function."""
    scorer = rouge_scorer.RougeScorer(ROUGE_NAMES, tokenizer=_Words())
    scores = [
        scorer.score("\n".join(split_sentences(target)), "\n".join(split_sentences(prediction)))
        for target, prediction in zip(targets, predictions, strict=True)
    ]
    return {name: 100 * sum(score[name].fmeasure for score in scores) / len(scores) for name in ROUGE_NAMES}


def all_scores(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """The standard metrics and those of the Gazeta protocol."""
    if not targets:
        raise UserError("There are no examples to score; check --data and --split.")
    if empty := sum(not prediction.strip() for prediction in predictions):
        log.warning("%d of %d predictions are empty, and score 0.", empty, len(predictions))
    scores = rouge(targets, predictions) | {
        "bleu": sacrebleu.corpus_bleu(predictions, [targets], force=True).score,
        "chrf": sacrebleu.corpus_chrf(predictions, [targets]).score,
        **gazeta_scores(predictions, targets),
    }
    # Rounding takes off floating-point dust, so that a perfect score is 100 and a null one 0.
    return {"examples": len(targets)} | {name: round(score, 10) for name, score in scores.items()}
