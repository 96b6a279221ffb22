"""A user's own files as a seqio Task."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import seqio
import tensorflow as tf

from t5x_ru.evaluation.metrics import rouge
from t5x_ru.tasks.vocabulary import SeqioVocabulary
from t5x_ru.text.reading import Layout, read_pairs
from t5x_ru.text.vocabulary import Vocabulary

_TEXT = tf.TensorSpec([], tf.string)


def local_task(
    files: Mapping[str, Sequence[Path]], layout: Layout, vocabulary: Vocabulary, name: str = "local_files"
) -> seqio.Task:
    """A summarization task over the files of each split. It is not registered."""

    def dataset(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        def rows() -> Iterator[dict[str, str]]:
            return (
                {"inputs": text, "targets": summary} for text, summary in read_pairs(files[split], layout)
            )

        return tf.data.Dataset.from_generator(rows, output_signature={"inputs": _TEXT, "targets": _TEXT})

    feature = seqio.Feature(SeqioVocabulary(vocabulary))
    return seqio.Task(
        name,
        source=seqio.FunctionDataSource(dataset, splits=list(files)),
        output_features={"inputs": feature, "targets": feature},
        preprocessors=[
            seqio.preprocessors.tokenize,
            seqio.CacheDatasetPlaceholder(),
            seqio.preprocessors.append_eos_after_trim,
        ],
        metric_fns=[rouge],
    )
