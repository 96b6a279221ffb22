"""Loss and ROUGE on held-out examples, during training."""

import hashlib
import json
import math
from collections.abc import Sequence

import numpy as np

from t5x_ru.data.batch import Example
from t5x_ru.data.cache import CachedSplit
from t5x_ru.data.views import View
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.errors import UserError
from t5x_ru.evaluation.metrics import rouge
from t5x_ru.inference import Runner
from t5x_ru.progress import progress_bar
from t5x_ru.text.vocabulary import Vocabulary
from t5x_ru.training.diet import Feed

_MOST_BLOCKS = 64  # of a corpus, whose held-out split may be large


class Validation:
    """The same examples with the same noise each time, spread evenly over each part's held-out split.

    The loss is over all of them, and ROUGE over those with summaries, against the whole reference.
    """

    def __init__(
        self, feeds: Sequence[Feed], count: int, vocabulary: Vocabulary, options: DecodingOptions, metric: str
    ) -> None:
        self._examples: list[Example] = []
        self._articles: list[Example] = []
        self._references: list[str] = []
        basis: list[object] = [repr(options)]
        for part, view, _, split in feeds:
            if not split:
                continue
            wanted = math.ceil(count * part.rate / sum(feed.part.rate for feed in feeds))
            chosen = _spread(split, view, wanted, _MOST_BLOCKS if part.objective else len(split.blocks))
            self._examples += chosen.values()
            basis.append([split.digest, len(chosen), repr(part.objective)])
            if not part.objective:
                self._articles += chosen.values()
                self._references += [
                    summary for index, (_, summary) in enumerate(split.texts()) if index in chosen
                ]
        if self._examples and not self._articles and metric != "loss":
            raise UserError(
                f"BEST_METRIC is {metric}, and there are no summaries to score; set it to 'loss'."
            )
        self._vocabulary, self._options, self._metric = vocabulary, options, metric
        self.yardstick = f"{metric}-{hashlib.sha256(json.dumps(basis).encode()).hexdigest()[:12]}"

    def __len__(self) -> int:
        return len(self._examples)

    def __call__(self, runner: Runner) -> dict[str, float]:
        with progress_bar("Validating", len(self._articles) or None) as advance:
            scores = runner.log_probabilities([example[:2] for example in self._examples])
            found = runner.generate(
                [example[0] for example in self._articles], self._options, progress=advance
            )
        summaries = [self._vocabulary.decode(best[0].tokens) if best else "" for best in found]
        loss = float(-np.concatenate(scores).mean(dtype=np.float64))
        return {"loss": loss} | (rouge(self._references, summaries) if summaries else {})

    def score(self, metrics: dict[str, float]) -> float | None:
        """What chooses the best checkpoint. A model that has diverged has no score."""
        if not math.isfinite(metrics["loss"]):
            return None
        return -metrics["loss"] if self._metric == "loss" else metrics[self._metric]


def _spread(split: CachedSplit, view: View, wanted: int, most_blocks: int) -> dict[int, Example]:
    """Examples by their index among those of the blocks looked at."""
    blocks = split.blocks[:: -(-len(split.blocks) // most_blocks)]
    places = [(block.shard, key) for block in blocks for key in view.survey(block)[0].tolist()]
    count = min(wanted, len(places))
    indices = [number * len(places) // count for number in range(count)]
    return {index: view.example(*places[index], [index]) for index in indices}
