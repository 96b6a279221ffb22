"""Gazeta: news with summaries and headlines (Ilya Gusev, arXiv 2006.11063), for TFDS and seqio."""

import contextlib
import hashlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from t5x_ru.data.task_names import GAZETA_COLUMNS
from t5x_ru.errors import UserError
from t5x_ru.io.readers.reading import read_rows
from t5x_ru.io.readers.rows import TableLayout
from t5x_ru.io.readers.splits import split_of
from t5x_ru.io.storage import cache_home
from t5x_ru.tasks.downloads import NotOnHubError, fetch, list_files
from t5x_ru.tasks.registry import make_task, register
from t5x_ru.tasks.settings import local_folder
from t5x_ru.tasks.sources import FileSource

log = logging.getLogger(__name__)

HUB_NAME = "IlyaGusev/gazeta"
COMMITS = {"v1": "55280de535b69caa4c9dbb7f2ef843c83ec48ae1", "v2": "06792b38aac50f97d0141e636fe0cafb255c98d3"}
LICENCE = "Gazeta's texts belong to gazeta.ru, and the data set is for non-commercial use only."
_FILES = {"train": "gazeta_train.jsonl", "validation": "gazeta_val.jsonl", "test": "gazeta_test.jsonl"}
_FIELDS = ("url", "text", "title", "summary", "date")
_NEEDED_FIELDS = ("text", "title", "summary")


class Gazeta(tfds.core.GeneratorBasedBuilder):
    """Downloads its version at a pinned commit, unless given the `folder` that holds its files."""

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
        splits = _local_files(self._folder) if self._folder else _hub_files(commit)
        return {split: self._generate_examples(paths) for split, paths in splits.items()}

    def _generate_examples(self, paths: list[Path]) -> Iterator[tuple[int, dict[str, str]]]:
        for index, row in enumerate(read_rows(paths, TableLayout(encoding="utf-8"), required=_NEEDED_FIELDS)):
            yield index, {field: row.as_written().text(field) for field in _FIELDS}


class GazetaSource(FileSource):
    def __init__(self, version: str, columns: Sequence[str]) -> None:
        super().__init__(list(_FILES), ["inputs", "targets"][-len(columns) :])
        self._version, self._columns = version, columns

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def rows(self, shard: str) -> Iterator[Sequence[str]]:
        builder = Gazeta(
            config=self._version, folder=local_folder(), data_dir=cache_home() / "tfds" / self._initial()
        )
        if not builder.is_prepared():
            log.info(LICENCE)
            with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its notices among our results
                builder.download_and_prepare()
        rows = builder.as_dataset(shard).as_numpy_iterator()
        return ([row[column].decode() for column in self._columns] for row in rows)

    def identity(self) -> Any:
        return [HUB_NAME, self._initial(), self._columns]

    def _initial(self) -> str:
        if not (folder := local_folder()):
            return COMMITS[self._version]
        digest = hashlib.sha256()
        for path in itertools.chain(*_local_files(folder).values()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:40]


def _local_files(folder: Path) -> dict[str, list[Path]]:
    splits = {
        split: [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()][:1]
        for split, name in _FILES.items()
    }
    if all(splits.values()):
        return splits
    names = (path.relative_to(folder) for path in folder.rglob("*.parquet"))
    return {
        split: [folder / name for name in own] for split, own in _parquet_files(names, str(folder)).items()
    }


def _hub_files(commit: str) -> dict[str, list[Path]]:
    try:
        return {split: [fetch(HUB_NAME, name, commit)] for split, name in _FILES.items()}
    except NotOnHubError:
        names = (Path(name) for name in list_files(HUB_NAME, commit) if name.endswith(".parquet"))
        splits = _parquet_files(names, HUB_NAME)
        return {split: [fetch(HUB_NAME, str(name), commit) for name in own] for split, own in splits.items()}


def _parquet_files(names: Iterable[Path], place: str) -> dict[str, list[Path]]:
    """Groups names like `data/train-00000-of-00002.parquet` or `default/train/0000.parquet` by split."""
    names = sorted(names)
    splits = {split: [name for name in names if split_of(name, Path()) == split] for split in _FILES}
    for split, own in splits.items():
        if not own:
            raise UserError(
                f"{place} has no {split} split; it needs {', '.join(_FILES.values())}, or Parquet files that "
                "are named for all three splits. Check --task-dir."
            )
        if len({name.parent for name in own}) > 1:
            raise UserError(
                f"{place} has the {split} split in several folders; give one version with --task-dir."
            )
    return splits


for _version in COMMITS:
    for _suffix, _columns in GAZETA_COLUMNS.items():
        _source = GazetaSource(_version, _columns)
        register(make_task(f"gazeta_{_version}{_suffix}", _source, len(_columns) == 2), _source.identity)
