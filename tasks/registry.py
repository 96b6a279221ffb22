"""Makes the seqio Tasks of t5x_ru, and remembers how to tell whether their data has changed."""

from collections.abc import Callable
from typing import Any

import seqio

from t5x_ru.evaluation.metrics import rouge
from t5x_ru.tasks import settings
from t5x_ru.tasks.objectives import ObjectiveStep
from t5x_ru.tasks.vocabulary import SeqioVocabulary

# By task: JSON that changes whenever its text would. It lets a token cache be reused.
IDENTITIES: dict[str, Callable[[], Any]] = {}


def make_task(
    name: str, source: seqio.DataSource, summaries: bool, objective: str | None = None
) -> seqio.Task:
    feature = seqio.Feature(SeqioVocabulary(settings.vocabulary))
    last = ObjectiveStep(objective) if objective else seqio.preprocessors.append_eos_after_trim
    return seqio.Task(
        name,
        source=source,
        output_features=dict.fromkeys(
            ["inputs", "targets"] if summaries or objective else ["targets"], feature
        ),
        preprocessors=[seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder(), last],
        metric_fns=[rouge] if summaries else [],
    )


def register(task: seqio.Task, identity: Callable[[], Any]) -> None:
    seqio.TaskRegistry.add_provider(task.name, task)
    IDENTITIES[task.name] = identity
