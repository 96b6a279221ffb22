"""Runs a seqio Task up to its cache placeholder, with the vocabulary of the model at hand."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator

import numpy as np
import seqio
import tensorflow as tf

from t5x_ru.data.cache import Document
from t5x_ru.errors import UserError, suggest
from t5x_ru.tasks.local import local_task
from t5x_ru.tasks.vocabulary import SeqioVocabulary
from t5x_ru.text.reading import clean_text
from t5x_ru.text.splits import SPLIT_NAMES
from t5x_ru.text.vocabulary import Vocabulary

__all__ = ["documents", "find_task", "local_task", "splits_of", "task_names"]

_FEATURES = ("inputs", "targets")
# Training cuts each example and ends it, which is all that these do.
_ENDINGS = (seqio.preprocessors.append_eos, seqio.preprocessors.append_eos_after_trim)


def task_names() -> list[str]:
    return sorted(seqio.TaskRegistry.names())


def find_task(name: str) -> seqio.Task:
    if name in seqio.MixtureRegistry.names():
        raise UserError(f"{name} is a Mixture, and fine-tuning takes one Task; name one of its tasks.")
    if name not in task_names():
        remedy = (
            suggest(name, task_names())
            if task_names()
            else "register it in a module given by --module-import."
        )
        raise UserError(f"There is no task {name!r}; {remedy}")
    task = seqio.TaskRegistry.get(name)
    if set(task.output_features) != set(_FEATURES):
        raise UserError(
            f"The task {name} has the features {list(task.output_features)}; it needs {_FEATURES}."
        )
    return task


def splits_of(task: seqio.Task) -> dict[str, str]:
    """Our name for each split, with the task's own."""
    own = list(task.splits)
    return {(name if SPLIT_NAMES.get(name) in own else SPLIT_NAMES.get(name, name)): name for name in own}


def documents(
    task: seqio.Task, split: str, vocabulary: Vocabulary | None = None, prefix: str = ""
) -> Iterator[Document]:
    """A split in the source's order. Without a `vocabulary`, only the texts mean anything."""
    adapters = [
        SeqioVocabulary(vocabulary, start) if vocabulary else seqio.ByteVocabulary() for start in (prefix, "")
    ]
    features = {
        name: dataclasses.replace(task.output_features[name], vocabulary=adapter, add_eos=False)
        for name, adapter in zip(_FEATURES, adapters, strict=True)
    }
    steps = _cached_steps(task)
    dataset = task.source.get_dataset(splits_of(task)[split], shuffle=False)
    with seqio.map_seed_manager(0):
        for step in steps:
            dataset = seqio.utils.add_kwargs_to_transform(step, output_features=features)(dataset)
    texts = [f"{name}_pretokenized" for name in _FEATURES]
    ours = vocabulary is None or all(adapter.was_used for adapter in adapters)
    if not ours or not {*_FEATURES, *texts} <= dataset.element_spec.keys():
        raise UserError(
            f"The task {task.name} must turn the texts 'inputs' and 'targets' into tokens with "
            "seqio.preprocessors.tokenize, and keep what that adds; mend its preprocessors."
        )
    place = f"The task {task.name}, split {split}"
    try:
        for row in dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator():
            text, summary = (clean_text(row[name].decode(), place) for name in texts)
            yield Document(text, summary, *(np.asarray(row[name]) for name in _FEATURES))
    except (tf.errors.OpError, UnicodeDecodeError) as error:
        raise UserError(f"{place} cannot be read: {' '.join(str(error).split())[:400]}") from None


def _cached_steps(task: seqio.Task) -> list[Callable]:
    steps, cached = [], True
    for step in task.preprocessors:
        function = getattr(step, "func", step)
        name = getattr(function, "__name__", type(function).__name__)
        if isinstance(step, seqio.CacheDatasetPlaceholder):
            cached = False
        elif function in _ENDINGS:
            continue
        elif not cached:
            raise UserError(
                f"The task {task.name} runs {name} after its CacheDatasetPlaceholder, where t5x_ru runs no "
                "TensorFlow; move the step before the placeholder if its result may be cached."
            )
        elif "sequence_length" in inspect.signature(step).parameters:
            raise UserError(
                f"The step {name} of the task {task.name} takes sequence_length, and a token cache "
                "serves every length; remove the step or that argument."
            )
        else:
            steps.append(step)
    return steps
