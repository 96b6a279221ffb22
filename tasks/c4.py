"""C4 in English and mC4 in Russian, by Google and AllenAI, under ODC-BY and Common Crawl's terms of use."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

from t5x_ru.data.task_names import C4_OBJECTIVES
from t5x_ru.errors import UserError
from t5x_ru.io.readers.reading import read_rows
from t5x_ru.io.readers.rows import TableLayout
from t5x_ru.tasks.downloads import fetched_briefly
from t5x_ru.tasks.registry import make_task, register
from t5x_ru.tasks.settings import local_folder
from t5x_ru.tasks.sources import FileSource

HUB_NAME, REVISION = "allenai/c4", "1588ec454efa1a09f29cd18ddd04fe05fc8653a2"


@dataclasses.dataclass(frozen=True)
class _Split:
    stem: str  # of its files on the hub
    files: int
    tfds_name: str


class C4Source(FileSource):
    """Reads a prepared TFDS data set or the hub's files from the task's folder, or else the hub."""

    def __init__(self, config: str, train: _Split, validation: _Split) -> None:
        super().__init__(["train", "validation"], ["targets"])
        self._config, self._parts = config, {"train": train, "validation": validation}

    @property
    def splits(self) -> Sequence[str]:
        """A local copy may lack the validation files."""
        return [split for split in self._parts if split == "train" or self._find(split)]

    def list_shards(self, split: str) -> Sequence[str]:
        if not (shards := self._find(split)):
            raise UserError(
                f"{local_folder()} has neither a prepared c4/{self._config} of TFDS nor files like "
                f"{self._parts[split].stem}00000-of-*.json.gz; check --task-dir."
            )
        return shards

    def rows(self, shard: str) -> Iterator[Sequence[str]]:
        if not shard.endswith((".json.gz", ".json")):
            spec = {"text": tf.io.FixedLenFeature([], tf.string)}
            batches = (
                tf.data.TFRecordDataset(shard).batch(256).map(lambda rows: tf.io.parse_example(rows, spec))
            )
            yield from ([text.decode()] for batch in batches.as_numpy_iterator() for text in batch["text"])
            return
        with (
            contextlib.nullcontext(Path(shard))
            if local_folder()
            else fetched_briefly(HUB_NAME, shard, REVISION) as path
        ):
            yield from (
                [row.as_written().text("text")] for row in read_rows([path], TableLayout(encoding="utf-8"))
            )

    def identity(self) -> Any:
        """Returns what identifies the text.

        The hub's files never change, and local ones go by name and size.
        """
        if not local_folder():
            return [HUB_NAME, self._parts["train"].stem]
        paths = [Path(shard) for split in self.splits for shard in self.list_shards(split)]
        return [(path.name, path.stat().st_size) for path in paths]

    def _find(self, split: str) -> list[str]:
        part, folder = self._parts[split], local_folder()
        if folder is None:
            return [f"{self._config}/{part.stem}{n:05}-of-{part.files:05}.json.gz" for n in range(part.files)]
        places = [folder, folder / self._config, folder / "c4" / self._config]
        prepared = [path.parent for place in places for path in place.glob("*.*.*/dataset_info.json")]
        for version in [
            *sorted(prepared, reverse=True),
            *[folder] * (folder / "dataset_info.json").is_file(),
        ]:
            splits = tfds.builder_from_directory(version).info.splits
            if part.tfds_name in splits:
                return [str(path) for path in splits[part.tfds_name].filepaths]
        name = re.compile(rf"{re.escape(part.stem)}\d+-of-\d+\.json(\.gz)?")
        copies = {
            path.name.removesuffix(".gz"): path
            for place in places
            for path in place.glob("*")
            if name.fullmatch(path.name)
        }
        return [str(copies[key]) for key in sorted(copies)]


_SOURCES = {
    "c4_en": C4Source("en", _Split("c4-train.", 1024, "train"), _Split("c4-validation.", 8, "validation")),
    "mc4_ru": C4Source(
        "multilingual",
        _Split("c4-ru.tfrecord-", 4096, "ru"),
        _Split("c4-ru-validation.tfrecord-", 32, "ru-validation"),
    ),
}
for _name, _source in _SOURCES.items():
    for _ending, _objective in C4_OBJECTIVES.items():
        register(make_task(_name + _ending, _source, False, _objective), _source.identity)
