"""Runs a seqio Task up to its cache placeholder, with the vocabulary of the model at hand."""

import dataclasses
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import seqio
import tensorflow as tf

from t5x_ru.data.cache import Contents
from t5x_ru.data.encoding import Document
from t5x_ru.errors import UserError, require_number, suggest
from t5x_ru.io.readers.files import clean_text
from t5x_ru.io.readers.splits import TEST, VALIDATION, choose_split, split_named
from t5x_ru.tasks.metrics import TaskMetrics
from t5x_ru.tasks.objectives import objective_choice
from t5x_ru.tasks.registry import IDENTITIES
from t5x_ru.tasks.settings import configure
from t5x_ru.tasks.vocabulary import SeqioVocabulary
from t5x_ru.text.tokenizers.tokenizer_files import read_sentencepiece
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

__all__ = ["configure"]

log = logging.getLogger(__name__)

_FEATURES = ("inputs", "targets")
# Training cuts each example and ends it, which is all that these do.
_ENDINGS = (seqio.preprocessors.append_eos, seqio.preprocessors.append_eos_after_trim)
_TOKENIZERS = (seqio.preprocessors.tokenize, seqio.preprocessors.tokenize_and_append_eos)


def task_names() -> list[str]:
    return sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])


def mixture_rates(name: str) -> dict[str, float] | None:
    """Returns the rate of each task, if `name` is a Mixture."""
    if name not in seqio.MixtureRegistry.names():
        return None
    mixture = seqio.MixtureRegistry.get(name)
    try:
        rates = {task.name: float(mixture.get_rate(task)) for task in mixture.tasks}
    except (AssertionError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The rates of {name} cannot be worked out ({error}); give them as numbers."
        ) from None
    for task, rate in rates.items():
        require_number(f"The rate of {task} in {name}", rate)
    return {task: rate for task, rate in rates.items() if rate}


def objective_of(name: str) -> dict[str, Any] | None:
    return next(filter(None, map(objective_choice, _find_task(name).preprocessors)), None)


def vocabulary_of(name: str) -> Vocabulary | None:
    """Returns the task's own vocabulary, if that is a SentencePiece model. It has the task's extra ids."""
    own = _find_task(name).output_features["targets"].vocabulary
    if not isinstance(own, seqio.SentencePieceVocabulary):
        return None
    try:
        return Vocabulary(read_sentencepiece(own.sp_model, own.sentencepiece_model_file))
    except tf.errors.OpError as error:
        raise UserError(
            f"The vocabulary of the task {name} cannot be read ({error.message:.200}); mend its path."
        ) from None


def metrics_of(name: str, split: str | None, most: int | None) -> TaskMetrics | None:
    """Returns the metric functions of a user's task, for the examples of one split."""
    task = _find_task(name)
    if name in IDENTITIES or not task.metric_fns:
        return None
    splits = _splits(task)  # reading the examples has already said which is the default
    theirs = splits[choose_split(split or (TEST if TEST in splits else VALIDATION), splits, name)]
    return TaskMetrics(
        task, lambda: (one for shard in _shards(task, theirs)[:most] for one in _rows(task, theirs, shard))
    )


def has_summaries(name: str) -> bool:
    return _has_summaries(_find_task(name))


def source_files(
    name: str, vocabulary: Vocabulary, contents: Contents, most: int | None
) -> tuple[list[tuple[str, int]], Any]:
    """Returns the places of the files to cache, and the task's identity, if it is one of ours."""
    task = _find_task(name)
    if contents.summaries and not _has_summaries(task):
        raise UserError(
            f"The task {name} is plain text, with no summaries; train on it with `t5x-ru pretrain`."
        )
    if _cached_steps(task)[1] and (contents.sentences or not contents.summaries):
        raise UserError(
            f"The task {name} has steps after tokenize, which pretraining cannot keep; move them before it."
        )
    if _cached_steps(task)[1] and vocabulary.reads_in_context:
        raise UserError(
            f"The task {name} has steps after tokenize, and this model tokenizes a text and its summary each "
            "in its own way; move the steps before it."
        )
    if open_ended := [name for name, feature in task.output_features.items() if not feature.add_eos]:
        log.warning(
            "The task %s has add_eos=False for its %s; they get the model's end token all the same.",
            name,
            " and ".join(open_ended),
        )
    places = [place for place in file_places(name, most) if place[0] != TEST or contents.summaries]
    return places, IDENTITIES[name]() if name in IDENTITIES else None


def file_places(name: str, most: int | None) -> list[tuple[str, int]]:
    """Lists the first `most` files of each split, by its name and their numbers."""
    task = _find_task(name)
    return [
        (ours, number)
        for ours, theirs in _splits(task).items()
        for number in range(len(_shards(task, theirs)[:most]))
    ]


def file_documents(
    name: str, split: str, number: int, vocabulary: Vocabulary | None, prefix: str
) -> Iterator[Document]:
    task = _find_task(name)
    theirs = _splits(task)[split]
    return _documents(task, theirs, _shards(task, theirs)[number], vocabulary, prefix)


def texts(name: str, split: str | None, most: int | None) -> Iterator[tuple[str, str]]:
    task = _find_task(name)
    theirs = _splits(task)[choose_split(split, _splits(task), name)]
    return (one[:2] for shard in _shards(task, theirs)[:most] for one in _documents(task, theirs, shard))


def _find_task(name: str) -> seqio.Task:
    if name in seqio.MixtureRegistry.names():
        raise UserError(f"{name} is a Mixture, and this command takes one Task; name one of its tasks.")
    if name not in task_names():
        raise UserError(
            f"There is no task {name!r}; {suggest(name, task_names())} --module-import registers yours."
        )
    task = seqio.TaskRegistry.get(name)
    if not {"targets"} <= set(task.output_features) <= set(_FEATURES):
        raise UserError(
            f"The task {name} has the features {list(task.output_features)}; it needs {_FEATURES}."
        )
    return task


def _has_summaries(task: seqio.Task) -> bool:
    return "inputs" in task.output_features and not any(map(objective_choice, task.preprocessors))


def _splits(task: seqio.Task) -> dict[str, str]:
    """Returns our name for each split, with the task's own."""
    own = list(task.splits)
    return {(name if split_named(name) in own else split_named(name) or name): name for name in own}


def _shards(task: seqio.Task, split: str) -> list[seqio.ShardInfo | None]:
    """A cache placeholder is a task's word that the steps before it can run on each file alone."""
    count = len(task.source.list_shards(split)) if task.supports_caching else 1
    return [seqio.ShardInfo(index, count) for index in range(count)] if count > 1 else [None]


def _documents(*arguments: Any) -> Iterator[Document]:
    return (document for document, _ in _rows(*arguments))


def _rows(
    task: seqio.Task,
    split: str,
    shard: seqio.ShardInfo | None,
    vocabulary: Vocabulary | None = None,
    prefix: str = "",
) -> Iterator[tuple[Document, dict[str, Any]]]:
    """Streams each example with its whole row. Tokenizing is left to the cache, unless steps follow it."""
    names = _FEATURES if _has_summaries(task) else _FEATURES[1:]
    before, after = _cached_steps(task)
    features = {
        name: dataclasses.replace(
            task.output_features[name],
            vocabulary=SeqioVocabulary(vocabulary, prefix * (name == "inputs"))
            if vocabulary
            else seqio.ByteVocabulary(),
            add_eos=False,
        )
        for name in names
    }
    dataset = task.source.get_dataset(split, shuffle=False, shard_info=shard)
    with seqio.map_seed_manager(0):
        for step in before + after:
            dataset = seqio.utils.add_kwargs_to_transform(step, output_features=features)(dataset)
    keys = [f"{name}_pretokenized" if after else name for name in names]
    specs = dataset.element_spec
    if not all(key in specs and specs[key].dtype == tf.string for key in keys) or not specs.keys() >= set(
        names
    ):
        raise UserError(
            f"The task {task.name} must turn the texts {' and '.join(map(repr, names))} into tokens with "
            "seqio.preprocessors.tokenize, and keep what that adds; mend its preprocessors."
        )
    place = f"The task {task.name}, split {split}"
    try:
        for row in dataset.prefetch(256).as_numpy_iterator():
            text, summary, *_ = [*(clean_text(row[key].decode(), place) for key in keys), ""]
            yield Document(text, summary, (row["inputs"], row["targets"]) if after and summary else None), row
    except (tf.errors.OpError, UnicodeDecodeError) as error:
        ours = re.search(r"UserError: (.*)", str(error))  # raised inside the pipeline, and wrapped by it
        raise UserError(
            ours[1] if ours else f"{place} cannot be read: {' '.join(str(error).split())[:400]}"
        ) from None


def _cached_steps(task: seqio.Task) -> tuple[list[Callable], list[Callable]]:
    """Returns the steps before tokenizing and, if any follow it, that step with them."""
    steps: list[Callable] = []
    cached, first = True, None
    for step in task.preprocessors:
        function = getattr(step, "func", step)
        name = getattr(function, "__name__", type(function).__name__)
        if isinstance(step, seqio.CacheDatasetPlaceholder) or objective_choice(step):
            cached = False
        elif function in _ENDINGS:
            continue
        elif not cached:
            raise UserError(
                f"The task {task.name} runs {name} after its CacheDatasetPlaceholder, where t5x_ru runs no "
                "TensorFlow; "
                + (
                    "end the task with t5's span_corruption or a t5x_ru.tasks.ObjectiveStep in its place."
                    if "sequence_length" in inspect.signature(step).parameters
                    else "move the step before the placeholder if its result may be cached."
                )
            )
        elif "sequence_length" in inspect.signature(step).parameters:
            raise UserError(
                f"The step {name} of the task {task.name} takes sequence_length, and a token cache "
                "serves every length; remove the step or that argument."
            )
        else:
            first = len(steps) if first is None and function in _TOKENIZERS else first
            steps.append(step)
    if first is None:
        return steps, []
    return steps[:first], steps[first:] if len(steps) > first + 1 else []
