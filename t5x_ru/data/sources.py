"""Turns `--data` or `--task` into a token cache or into texts. TensorFlow is loaded only to run a task."""

import dataclasses
import hashlib
import importlib
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from t5x_ru.data.cache import FORMAT_VERSION, MANIFEST_FILE, Document, TokenCache, write_cache
from t5x_ru.errors import UserError
from t5x_ru.progress import progress_bar
from t5x_ru.storage import cache_home, is_vacant, staged_folder
from t5x_ru.text.reading import Layout, read_pairs
from t5x_ru.text.splits import TEST, TRAIN, choose_split, find_splits
from t5x_ru.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_READING_VERSION = 1  # raise it when the same files would give other text, so that old caches are not found


@dataclasses.dataclass(frozen=True)
class Source:
    """Files or a built cache (`data`), or a seqio task that importing `modules` registers."""

    data: str | None = None
    task: str | None = None
    modules: Sequence[str] = ()
    layout: Layout = dataclasses.field(default_factory=Layout)

    def __post_init__(self) -> None:
        if (self.data is None) == (self.task is None):
            raise UserError("Give the data with one of --data PATH and --task NAME.")

    def __str__(self) -> str:
        return str(self.data or self.task)

    def built_cache(self) -> TokenCache | None:
        folder = Path(self.data).expanduser() if self.data else None
        return TokenCache(folder) if folder and TokenCache.is_at(folder) else None

    def cache(self, vocabulary: Vocabulary, prefix: str, out: Path | None = None) -> TokenCache:
        """The source's tokens, in `out` or among our own caches, which unchanged files reuse."""
        if out is not None and not is_vacant(out):
            raise UserError(f"{out} already exists; choose a new folder for the cache.")
        cache = self.built_cache()
        if cache is None:
            cache = (
                self._cache_task(vocabulary, prefix) if self.task else self._cache_files(vocabulary, prefix)
            )
        if cache.vocabulary.fingerprint != vocabulary.fingerprint:
            raise UserError(
                f"{self} was built with another vocabulary; build it anew with `t5x-ru data cache`."
            )
        if cache.prefix != prefix:
            raise UserError(
                f"{self} was built with the prefix {cache.prefix!r}, not {prefix!r}; build it anew."
            )
        if out is None:
            return cache
        with staged_folder(out) as folder:
            shutil.copytree(cache.folder, folder, dirs_exist_ok=True)
        return TokenCache(out)

    def pairs(self, split: str | None) -> Iterator[tuple[str, str]]:
        """The documents and summaries of a split: by default test, else validation."""
        if self.task:
            bridge = self.seqio_bridge()
            task = bridge.find_task(self.task)
            documents = bridge.documents(task, choose_split(split, bridge.splits_of(task), self.task))
            return ((document.text, document.summary) for document in documents)
        if cache := self.built_cache():
            split = choose_split(split, cache.splits, str(self))
            if split == TRAIN:
                raise UserError(f"{self} keeps no text of its train split; evaluate on the files themselves.")
            return cache.splits[split].texts()
        files = find_splits(str(self), lone_split=split or TEST, by_name=split is not None)
        return read_pairs(files[choose_split(split, files, str(self))], self.layout)

    def seqio_bridge(self) -> ModuleType:
        return load_tasks(self.modules)

    def _cache_files(self, vocabulary: Vocabulary, prefix: str) -> TokenCache:
        files = find_splits(str(self))
        contents = {split: [_digest(path) for path in paths] for split, paths in files.items()}
        recipe = [
            FORMAT_VERSION,
            _READING_VERSION,
            dataclasses.astuple(self.layout),
            prefix,
            vocabulary.fingerprint,
        ]
        key = hashlib.sha256(json.dumps([contents, recipe], sort_keys=True).encode()).hexdigest()
        if TokenCache.is_at(folder := _home() / key[:24]):
            return TokenCache(folder)

        # Reading everything first finds a broken line at once, and outside TensorFlow's tracebacks.
        counts = {}
        for split, paths in files.items():
            try:
                counts[split] = sum(1 for _ in read_pairs(paths, self.layout))
            except UserError as error:
                if split != TEST:
                    raise
                log.warning("The test split is left out, as training does not need it. %s", error)
        bridge = self.seqio_bridge()
        task = bridge.local_task({split: files[split] for split in counts}, self.layout, vocabulary)
        splits = {split: bridge.documents(task, split, vocabulary, prefix) for split in counts}
        return _build(splits, counts, vocabulary, prefix, folder.name)

    def _cache_task(self, vocabulary: Vocabulary, prefix: str) -> TokenCache:
        """Runs the task each time: nothing short of that shows whether its code or its files have changed."""
        bridge = self.seqio_bridge()
        task = bridge.find_task(self.task)
        splits = {
            split: bridge.documents(task, split, vocabulary, prefix) for split in bridge.splits_of(task)
        }
        return _build(splits, {}, vocabulary, prefix)


def load_tasks(modules: Sequence[str]) -> ModuleType:
    """Imports seqio, then the user's modules of tasks. Returns `t5x_ru.tasks.bridge`."""
    try:
        bridge = importlib.import_module("t5x_ru.tasks.bridge")
    except ImportError as error:
        raise UserError(
            f"Running a data task takes TensorFlow and seqio ({error}); install them, or build a cache "
            "elsewhere with `t5x-ru data cache` and give it as --data."
        ) from None
    if modules and "" not in sys.path:
        sys.path.append("")
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise UserError(f"{module} is not a module's name; write it as in an import, like my_tasks.")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import {module} ({error}); give a module's name, without .py.") from None
    return bridge


def _build(
    splits: Mapping[str, Iterable[Document]],
    counts: Mapping[str, int],
    vocabulary: Vocabulary,
    prefix: str,
    name: str | None = None,
) -> TokenCache:
    """Writes a cache among our own. Without a `name` it is named for its content."""

    def counted(split: str) -> Iterator[Document]:
        with progress_bar(f"Tokenizing {split}", counts.get(split)) as advance:
            for document in splits[split]:
                advance(1)
                yield document

    _home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".building", dir=_home()) as staging:
        built = Path(staging, "cache")
        built.mkdir()
        write_cache(built, {split: counted(split) for split in splits}, vocabulary, prefix)
        folder = _home() / (name or _digest(built / MANIFEST_FILE)[:24])
        try:
            built.rename(folder)
        except OSError:
            if not TokenCache.is_at(folder):  # else the same cache is there already, and may be in use
                raise
    return TokenCache(folder)


def _home() -> Path:
    return cache_home() / "tokens"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
