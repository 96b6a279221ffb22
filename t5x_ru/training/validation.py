"""Loss and ROUGE on held-out examples, during training."""

import hashlib
import json
import math

import numpy as np

from t5x_ru.data.batch import Lengths
from t5x_ru.data.cache import CachedSplit
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.evaluation.metrics import rouge
from t5x_ru.inference import Runner
from t5x_ru.progress import progress_bar
from t5x_ru.text.vocabulary import Vocabulary


class Validation:
    """The same `count` examples each time, spread evenly over the split. References are scored whole."""

    def __init__(
        self,
        split: CachedSplit,
        count: int,
        lengths: Lengths,
        vocabulary: Vocabulary,
        options: DecodingOptions,
        metric: str,
    ) -> None:
        count = min(count, len(split))
        chosen = {index * len(split) // count for index in range(count)}
        self._examples = [vocabulary.framing.around(split[index], lengths) for index in sorted(chosen)]
        self._references = [summary for index, (_, summary) in enumerate(split.texts()) if index in chosen]
        self._vocabulary, self._options, self._metric = vocabulary, options, metric
        basis = json.dumps([split.digest, count, repr(options)])
        self.yardstick = f"{metric}-{hashlib.sha256(basis.encode()).hexdigest()[:12]}"

    def __call__(self, runner: Runner) -> dict[str, float]:
        with progress_bar("Validating", len(self._examples)) as advance:
            loss = -np.concatenate(runner.log_probabilities(self._examples)).mean(dtype=np.float64)
            found = runner.generate([inputs for inputs, _ in self._examples], self._options, progress=advance)
        summaries = [self._vocabulary.decode(best[0].tokens) if best else "" for best in found]
        return {"loss": float(loss)} | rouge(self._references, summaries)

    def score(self, metrics: dict[str, float]) -> float | None:
        """What chooses the best checkpoint. A model that has diverged has no score."""
        if not math.isfinite(metrics["loss"]):
            return None
        return -metrics["loss"] if self._metric == "loss" else metrics[self._metric]
