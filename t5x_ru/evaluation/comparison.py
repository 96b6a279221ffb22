"""Systems' summaries of the same examples, and all that `evaluate` says of them."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

from loky import ProcessPoolExecutor

from t5x_ru.evaluation import bootstrap, metrics
from t5x_ru.evaluation.baselines import BASELINES
from t5x_ru.evaluation.summary_statistics import compared_words, percentage, summary_statistics
from t5x_ru.evaluation.support import DocumentWords, Names, Token
from t5x_ru.io.processes import count_cores, start_worker_process

log = logging.getLogger(__name__)

_LEAST_SHARED_ROWS = 1000  # fewer do not repay starting a process


@dataclasses.dataclass(frozen=True)
class Examples:
    rows: Sequence[int]  # in the split, from 0
    texts: Sequence[str]
    references: Sequence[Sequence[str]]  # one or more for each text
    trained_on: int = 0  # examples that are left out, as a model was trained on them

    @functools.cached_property
    def first_references(self) -> list[str]:
        return [own[0] for own in self.references]

    @functools.cached_property
    def documents(self) -> list[DocumentWords]:
        return [*map(DocumentWords, self.texts)]

    @functools.cached_property
    def words(self) -> list[list[str]]:
        return [*map(compared_words, self.texts)]

    @functools.cached_property
    def names(self) -> Names:
        return Names([*self.texts, *self.first_references])

    def baseline(self, name: str, seed: int) -> "System":
        summaries = [BASELINES[name](*pair, seed) for pair in zip(self.texts, self.references, strict=True)]
        return System(name, self, summaries, is_baseline=True)


@dataclasses.dataclass(frozen=True)
class System:
    name: str
    examples: Examples
    summaries: Sequence[str]
    is_baseline: bool = False
    log_lines: Sequence[dict[str, Any]] = ()  # of the run that trained it
    likelihood: dict[str, float] = dataclasses.field(default_factory=dict)  # of the references, to a model
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # with which a model ran
    task_metrics: dict[str, float] = dataclasses.field(
        default_factory=dict
    )  # by a seqio task's own functions
    has_texts: bool = True  # if not, the statistics that compare a summary with its document are left out

    @functools.cached_property
    def sufficient_statistics(self) -> dict[str, bootstrap.SufficientStatistics]:
        return metrics.sufficient_statistics(self.examples.references, self.summaries)

    @functools.cached_property
    def judged(self) -> list[list[Token]]:
        pairs = zip(self.examples.documents, self.summaries, strict=True)
        return [document.judge(summary, self.examples.names) for document, summary in pairs]

    @functools.cached_property
    def statistics(self) -> dict[str, float]:
        statistics = summary_statistics(self.examples.words, self.summaries)
        if not self.has_texts:
            return {name: value for name, value in statistics.items() if not name.startswith("new_")}
        for kind in "number", "name":
            found = [token.supported for tokens in self.judged for token in tokens if token.kind == kind]
            statistics[f"unsupported_{kind}s"] = percentage(found.count(False), len(found))
        return statistics

    def figures(self) -> dict[str, Any]:
        if empty := sum(not summary.strip() for summary in self.summaries):
            log.warning(
                "%s: %d of %d predictions are empty, and score 0.", self.name, empty, len(self.summaries)
            )
        unsupported = []
        for row, summary, tokens in zip(self.examples.rows, self.summaries, self.judged, strict=True):
            lacking = {
                f"{kind}s": [
                    summary[one.start : one.stop] for one in tokens if one.kind == kind and not one.supported
                ]
                for kind in ("number", "name")
            }
            if any(lacking.values()):
                unsupported.append({"row": row} | lacking)
        finite = {name: value if math.isfinite(value) else None for name, value in self.likelihood.items()}
        return {
            **({"likelihood": finite} if finite else {}),
            **({"settings": self.settings} if self.settings else {}),
            **{name: counts.score for name, counts in self.sufficient_statistics.items()},
            **{name: value if math.isfinite(value) else None for name, value in self.task_metrics.items()},
            **self.statistics,
            "intervals": {name: counts.interval for name, counts in self.sufficient_statistics.items()},
            **({"unsupported": unsupported} if self.has_texts else {}),
        }

    def against(self, other: "System") -> dict[str, Any]:
        return {"a": self.name, "b": other.name} | {
            name: bootstrap.compare(counts, other.sufficient_statistics[name])
            for name, counts in self.sufficient_statistics.items()
        }


def figures(systems: Sequence[System]) -> dict[str, Any]:
    """Returns what `evaluate --json` prints. The first system's own figures are at the top level."""
    first, *others = systems
    examples = first.examples
    reference = System("reference", examples, examples.first_references, has_texts=first.has_texts)
    if len(examples.rows) >= _LEAST_SHARED_ROWS and count_cores() > 1:
        _score_while_reading(systems, reference)
    own = [system.figures() for system in systems]
    found = {"examples": len(examples.rows), "trained_on": examples.trained_on} | own[0]
    found["reference"] = reference.statistics
    if others:
        found["systems"] = [{"name": system.name} | one for system, one in zip(systems, own, strict=True)]
        found["comparisons"] = [first.against(other) for other in others]
    return found


def _score_while_reading(systems: Sequence[System], reference: System) -> None:
    """Computes the systems' metrics in other processes, while this one compares them with the documents."""
    workers = min(len(systems), count_cores() - 1)
    pool = ProcessPoolExecutor(workers, initializer=start_worker_process, initargs=(os.getpid(),))
    try:
        scored = [
            pool.submit(metrics.sufficient_statistics, one.examples.references, one.summaries)
            for one in systems
        ]
        for system in *systems, reference:
            _ = system.statistics
        for system, future in zip(systems, scored, strict=True):
            vars(system)["sufficient_statistics"] = future.result()  # where the property keeps its value
    finally:
        pool.shutdown(kill_workers=True)
