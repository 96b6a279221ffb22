"""Gazeta: news with summaries and headlines (Ilya Gusev, arXiv 2006.11063), for TFDS and seqio."""

import contextlib
import hashlib
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from t5x_ru.errors import UserError
from t5x_ru.storage import cache_home
from t5x_ru.tasks.downloads import fetch
from t5x_ru.tasks.registry import make_task, register
from t5x_ru.tasks.settings import local_folder
from t5x_ru.tasks.sources import FileSource
from t5x_ru.text.reading import read_rows
from t5x_ru.text.rows import Layout

log = logging.getLogger(__name__)

HUB_NAME = "IlyaGusev/gazeta"
COMMITS = {"v1": "55280de535b69caa4c9dbb7f2ef843c83ec48ae1", "v2": "06792b38aac50f97d0141e636fe0cafb255c98d3"}
LICENCE = "Gazeta's texts belong to gazeta.ru, and the data set is for non-commercial use only."
_FILES = {"train": "gazeta_train.jsonl", "validation": "gazeta_val.jsonl", "test": "gazeta_test.jsonl"}
_FIELDS = ("url", "text", "title", "summary", "date")


class Gazeta(tfds.core.GeneratorBasedBuilder):
    """Downloads its version at a pinned commit, unless given the `folder` that holds the three files."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in COMMITS)

    def __init__(self, *, folder: Path | None = None, **settings: Any) -> None:
        self._folder = folder
        super().__init__(**settings)

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"Russian news articles with their summaries and headlines. {LICENCE}",
            features=tfds.features.FeaturesDict({field: tfds.features.Text() for field in _FIELDS}),
            homepage=f"https://huggingface.co/datasets/{HUB_NAME}",
            license=LICENCE,
            disable_shuffling=True,  # predictions line up with the files' rows
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        commit = COMMITS[self.builder_config.name]
        paths = (
            _local_files(self._folder)
            if self._folder
            else {split: fetch(HUB_NAME, name, commit) for split, name in _FILES.items()}
        )
        return {split: self._generate_examples(path) for split, path in paths.items()}

    def _generate_examples(self, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
        for index, row in enumerate(read_rows([path], Layout(encoding="utf-8"))):
            yield index, {field: row.text(field) for field in _FIELDS}


class GazetaSource(FileSource):
    def __init__(self, version: str, columns: Sequence[str]) -> None:
        super().__init__(list(_FILES), ["inputs", "targets"][-len(columns) :])
        self._version, self._columns = version, columns

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def rows(self, shard: str) -> Iterator[Sequence[str]]:
        builder = Gazeta(
            config=self._version, folder=local_folder(), data_dir=cache_home() / "tfds" / self._origin()
        )
        if not builder.is_prepared():
            log.info(LICENCE)
            with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its notices among our results
                builder.download_and_prepare()
        rows = builder.as_dataset(shard).as_numpy_iterator()
        return ([row[column].decode() for column in self._columns] for row in rows)

    def identity(self) -> Any:
        return [HUB_NAME, self._origin(), self._columns]

    def _origin(self) -> str:
        if not (folder := local_folder()):
            return COMMITS[self._version]
        digest = hashlib.sha256()
        for path in _local_files(folder).values():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:40]


def _local_files(folder: Path) -> dict[str, Path]:
    paths = {}
    for split, name in _FILES.items():
        paths[split] = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
        if not paths[split].is_file():
            raise UserError(f"{folder} has no {name}; it needs {', '.join(_FILES.values())}.")
    return paths


for _version in COMMITS:
    for _suffix, _columns in (
        ("", ["text", "summary"]),
        ("_headlines", ["text", "title"]),
        ("_text", ["text"]),
    ):
        _source = GazetaSource(_version, _columns)
        register(make_task(f"gazeta_{_version}{_suffix}", _source, len(_columns) == 2), _source.identity)
