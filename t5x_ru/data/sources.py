"""Turns `--data` or `--task` into a token cache or into texts. TensorFlow is loaded only to run a task."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import itertools
import json
import logging
import math
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from t5x_ru.data.building import Recipe, SourceFile, build, link_shards
from t5x_ru.data.cache import MANIFEST_FILE, RECIPE_FILE, Contents, TokenCache
from t5x_ru.data.encoding import Document
from t5x_ru.errors import UserError
from t5x_ru.io.buckets import in_bucket, locate
from t5x_ru.io.readers.compression import COMPRESSIONS
from t5x_ru.io.readers.reading import (
    fingerprint_file,
    is_table,
    read_documents,
    read_pairs,
    read_references,
    read_rows,
    read_texts,
)
from t5x_ru.io.readers.rows import Row, TableLayout
from t5x_ru.io.readers.splits import TEST, TRAIN, choose_split, find_splits, training_files
from t5x_ru.io.storage import cache_home, scratch_folder, write_json
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_READING_VERSION = 2  # raise it when the same files would give other text, so that old caches are not found
_MOST_FILES_UNASKED = 100  # of a task: beyond it lie hundreds of gigabytes
_GROUP_BYTES = 1 << 20
_MOST_SHARED_FILES, _MOST_SHARED_BYTES = 4, 500 * 10**6

RowsInMemory = Mapping[str, Sequence[Document]]  # by split
# It is a function of each text with its reference, and of the predictions.
TaskMetrics = Callable[[Sequence[tuple[str, str]], Sequence[str]], dict[str, float]]


class RowFile(NamedTuple):
    split: str
    rows: Callable[[], Iterator[Row]]  # streams them anew, with all their fields


@dataclasses.dataclass(frozen=True)
class Source:
    """A source is files or a built cache (`data`), or a seqio task: ours, or one that `modules` register."""

    data: str | None = None
    task: str | None = None
    modules: Sequence[str] = ()
    layout: TableLayout = dataclasses.field(default_factory=TableLayout)
    task_dir: str | None = None  # a local copy of the task's data set
    max_shards: int | None = None  # files to take of each split
    # These take the place of the files' splits. With a train split among them, `data` is only their name.
    rows: RowsInMemory | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if (self.data is None) == (self.task is None):
            raise UserError("Give the data with one of --data PATH and --task NAME.")

    def __str__(self) -> str:
        return str(self.data or self.task)

    @functools.cached_property
    def built_cache(self) -> TokenCache | None:
        """Returns the cache that `data` names, if it does. It is opened once, as that lists every file."""
        folder = locate(self.data) if self.data and TRAIN not in (self.rows or ()) else None
        if folder and TokenCache.is_at(folder):
            if self.rows:
                raise UserError(f"{self} is a token cache, with its own splits; leave validation out.")
            return TokenCache(folder)
        if folder and in_bucket(folder):
            raise UserError(
                f"{self} is not a token cache, the only data read from a bucket; build one there with "
                "`t5x-ru data cache`."
            )
        return None

    def members(self) -> list[tuple["Source", float]]:
        """Lists the tasks of a seqio Mixture, with their rates. Any other source is its own only member."""
        rates = self._bridge().mixture_rates(self.task) if self.task else None
        return (
            [(dataclasses.replace(self, task=name), rate) for name, rate in rates.items()]
            if rates
            else [(self, 1.0)]
        )

    def objective(self) -> dict[str, Any] | None:
        """Returns the objective that the task ends with, if any."""
        if self.task:
            return self._bridge().objective_of(self.task)
        return cache.objective if (cache := self.built_cache) else None

    def vocabulary(self) -> Vocabulary | None:
        """Returns the vocabulary that the cache was built with, or that the task states."""
        if self.task:
            return self._bridge().vocabulary_of(self.members()[0][0].task)
        return cache.vocabulary if (cache := self.built_cache) else None

    def metrics(self, split: str | None) -> TaskMetrics | None:
        """Returns the task's own metrics for a split, if it has any."""
        return self._bridge().metrics_of(self.task, split, self.max_shards) if self.task else None

    def has_summaries(self) -> bool:
        if self.task:
            return self._bridge().has_summaries(self.task)
        if cache := self.built_cache:
            return cache.contents.summaries
        path = next(iter(self._splits().values()))[0]
        rows = read_rows([path], self.layout) if is_table(path, self.layout) else iter(())
        return any(row.has(self.layout.target_field) for row in itertools.islice(rows, 1000))

    def cache(
        self,
        vocabulary: Vocabulary,
        contents: Contents,
        model_flags: Sequence[str] = (),
        shared: bool = False,
    ) -> TokenCache:
        """Returns the built cache that the source is, or else builds one, which unchanged files reuse.

        A job that is `shared` between hosts costs too much to wait for more than a small one.
        """
        if self.task_dir and not self.task:
            log.warning("--task-dir has no effect on %s, which is not a task.", self)
        if cache := self.built_cache:
            if self.max_shards:
                log.warning("--max-shards has no effect on the built cache %s; all of it is used.", self)
            self._require_fit(cache, vocabulary, contents)
            return cache
        if shared and self.data and (size := self._bytes()) > _MOST_SHARED_BYTES:
            raise self._too_large(f"holds {size / 1e6:,.0f} MB", contents, model_flags)
        recipe, home = self.recipe(vocabulary, contents), cache_home() / "tokens"
        most = _MOST_SHARED_FILES if shared else math.inf if self.max_shards else _MOST_FILES_UNASKED
        if self.task and len(recipe.files) > most:
            raise self._too_large(f"has {len(recipe.files)} files", contents, model_flags)
        if recipe.identity is None:
            return _build_anew(recipe, home)
        folder = home / (recipe.key if self.task else f"{recipe.key}-{_READING_VERSION}")
        with contextlib.suppress(UserError):  # it is unfinished or damaged
            return TokenCache(folder, verify_all=True)
        write_json(folder / RECIPE_FILE, recipe.record)
        link_shards(folder, recipe, sorted(set(home.glob("[!.]*")) - {folder}))
        build(folder, recipe)
        return TokenCache(folder)

    def recipe(self, vocabulary: Vocabulary, contents: Contents) -> Recipe:
        if self.task:
            places, identity = self._bridge().source_files(self.task, vocabulary, contents, self.max_shards)
            files = [
                SourceFile(
                    split,
                    number,
                    functools.partial(self._task_documents, split, number, vocabulary, contents.prefix),
                    identity=identity and [identity, split, number],
                )
                for split, number in places
            ]
            return Recipe(files, identity, vocabulary, contents, self.objective())
        if self.built_cache:
            raise UserError(f"{self} is a token cache already; copy the folder if you need it elsewhere.")
        rows = self.rows or {}
        splits = {
            split: paths[: self.max_shards] for split, paths in self._splits().items() if split not in rows
        }
        if TEST in splits and not (contents.summaries and self._is_readable(splits[TEST])):
            del splits[TEST]

        def documents(paths: list[Path]) -> Iterator[Document]:
            if not contents.summaries:
                return (Document(text) for path in paths for text in read_documents(path, self.layout))
            return (
                Document(text, next(iter(references), ""), other_summaries=references[1:])
                for text, references in read_references(paths, self.layout)
            )

        def check(paths: list[Path]) -> None:
            collections.deque(documents(paths), 0)

        files, digests, layout = [], [], dataclasses.astuple(self.layout)
        for split, paths in splits.items():
            for number, group in enumerate(_gather_small(paths)):
                digests += (own_digests := [fingerprint_file(path, self.layout) for path in group])
                readers = functools.partial(documents, group), functools.partial(check, group)
                files.append(
                    SourceFile(split, number, *readers, [_READING_VERSION, split, own_digests, layout])
                )
        for split, given in rows.items():
            own = given if contents.summaries else [Document(document.text) for document in given]
            files.append(SourceFile(split, 0, own.__iter__))
            digests.append(_digest_of_rows(own))
        return Recipe(files, [1, digests, layout], vocabulary, contents)

    def _task_documents(
        self, split: str, number: int, vocabulary: Vocabulary | None = None, prefix: str = ""
    ) -> Iterator[Document]:
        """Streams one file of the task. It finds the task by name, so that it can run in another process."""
        return self._bridge().file_documents(self.task, split, number, vocabulary, prefix)

    def examples(self, split: str | None) -> Iterator[tuple[str, list[str]]]:
        """Streams each document of a split with its summaries: by default of test, else of validation."""
        if (self.task or self.built_cache) and not self.has_summaries():
            raise UserError(f"{self} has no summaries to score against; give data that has.")
        if self.task:
            pairs = self._bridge().texts(self.task, split, self.max_shards)
            return ((text, [summary] if summary else []) for text, summary in pairs)
        if cache := self.built_cache:
            split = choose_split(split, cache.splits, str(self))
            if split == TRAIN:
                raise UserError(f"{self} keeps no text of its train split; evaluate on the files themselves.")
            return cache.splits[split].texts()
        return read_references(self._files_of(split), self.layout)

    def has_field(self, name: str, split: str | None) -> bool:
        """Tells whether the files that `examples` reads are tables with this field."""
        if self.task or self.built_cache:
            return False
        with contextlib.suppress(UserError):  # a table's header is found by its fields
            return any(read_rows(self._files_of(split)[:1], self.layout, required=[name]))
        return False

    def _splits(self) -> dict[str, list[Path]]:
        return {} if TRAIN in (self.rows or ()) else find_splits(str(self), layout=self.layout)

    def _files_of(self, split: str | None) -> list[Path]:
        files = find_splits(
            str(self), lone_split=split or TEST, by_name=split is not None, layout=self.layout
        )
        return files[choose_split(split, files, str(self))]

    def row_files(self) -> list[RowFile]:
        """Lists the parts that can be read each on its own, split by split."""
        self._require_text()

        def groups(paths: list[Path]) -> list[list[Path]]:
            """Documents stay together, as an unreadable one is an error only if all of them are."""
            return _gather_small(paths) if all(is_table(path, self.layout) for path in paths) else [paths]

        if not self.task:
            return [
                RowFile(split, functools.partial(read_rows, group, self.layout))
                for split, paths in self._splits().items()
                for group in groups(paths[: self.max_shards])
            ]

        def rows(split: str, number: int) -> Iterator[Row]:
            fields = self.layout.source_field, self.layout.target_field
            for index, document in enumerate(self._task_documents(split, number), 1):
                place = f"{self}, file {number + 1}, example {index}"
                yield Row(dict(zip(fields, document, strict=False)), place, verbatim=True)

        places = self._bridge().file_places(self.task, self.max_shards)
        return [RowFile(split, functools.partial(rows, split, number)) for split, number in places]

    def training_texts(self) -> Iterable[str]:
        """Streams all the text of the train split, to learn a vocabulary from."""
        if self.task:
            pairs = self._bridge().texts(self.task, TRAIN, self.max_shards or 1)
            return (text for pair in pairs for text in pair)
        self._require_text()
        return read_texts(training_files(str(self), self.layout)[: self.max_shards], self.layout)

    def _require_text(self) -> None:
        if self.built_cache:
            raise UserError(
                f"{self} is a token cache, which keeps no training text; give the files themselves."
            )

    def _bytes(self) -> int:
        """Estimates the size of the text, taking a compressed file as a quarter of its content."""
        paths = (path for paths in self._splits().values() for path in paths[: self.max_shards])
        files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
        return sum(file.stat().st_size * (4 if file.suffix.lower() in COMPRESSIONS else 1) for file in files)

    def _too_large(self, size: str, contents: Contents, model_flags: Sequence[str]) -> UserError:
        default, layout = dataclasses.asdict(TableLayout()), dataclasses.asdict(self.layout)
        flags = {
            "data": self.data,
            "task": self.task,
            "task_dir": self.task_dir,
            "max_shards": self.max_shards,
        }
        flags |= {name: value for name, value in layout.items() if value != default[name]}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]
        words += [f"--module-import={module}" for module in self.modules]
        words += [f"--prefix={contents.prefix}" if contents.summaries else "--text-only"]
        words += ["--no-sentences"] * (not contents.sentences)
        return UserError(
            f"{self} {size}, too much to tokenize while a run waits; take a part with --max-shards N, or run "
            f"`t5x-ru data cache {shlex.join([*words, *model_flags])} --out CACHE` on any CPU machine, "
            "and give --data CACHE."
        )

    def _bridge(self) -> ModuleType:
        bridge = load_tasks(self.modules)
        bridge.configure(folder=self.task_dir)
        return bridge

    def _is_readable(self, test_files: Sequence[Path]) -> bool:
        try:
            return all(True for _ in read_pairs(test_files, self.layout))
        except UserError as error:
            # Said only if the training files are sound, since a wrong field name fails them all.
            next(read_pairs(next(iter(self._splits().values())), self.layout), None)
            log.warning("The test split is left out, as training does not need it. %s", error)
            return False

    def _require_fit(self, cache: TokenCache, vocabulary: Vocabulary, wanted: Contents) -> None:
        vocabulary.encode_prefix(wanted.prefix)  # refuses a token that the model has no row for
        held, text_layout = cache.contents, vocabulary.spec.text_layout
        if (
            cache.vocabulary.fingerprint != vocabulary.fingerprint
            and cache.vocabulary.spec.text_layout != text_layout
        ):
            raise UserError(
                f"{self} was built for another kind of model; give the --init that it was built with, or "
                "build it anew with `t5x-ru data cache --init`."
            )
        for fits, problem in (
            (cache.vocabulary.fingerprint == vocabulary.fingerprint, "with another vocabulary"),
            (held.prefix == wanted.prefix, f"with the prefix {held.prefix!r}, not {wanted.prefix!r}"),
            (held.summaries or not wanted.summaries, "without summaries"),
            (held.sentences or not wanted.sentences, "without the sentences that this objective needs"),
        ):
            if not fits:
                command = "t5x-ru data cache" + " --text-only" * (not wanted.summaries)
                raise UserError(f"{self} was built {problem}; build it anew with `{command}`.")


def load_tasks(modules: Sequence[str]) -> ModuleType:
    """Imports seqio and our tasks, then the user's modules of tasks. Returns `t5x_ru.tasks.bridge`."""
    try:
        bridge = importlib.import_module("t5x_ru.tasks.bridge")
    except ImportError as error:
        raise UserError(
            f"Running a seqio task takes TensorFlow and seqio ({error}); install them, or build a cache "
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


def _gather_small(paths: Sequence[Path]) -> list[list[Path]]:
    """Groups small files into one shard, since rows never reach across shards."""
    groups: list[list[Path]] = []
    total = 0
    for path in paths:
        if not groups or total >= _GROUP_BYTES:
            groups.append([])
            total = 0
        groups[-1].append(path)
        total += path.stat().st_size
    return groups


def _build_anew(recipe: Recipe, home: Path) -> TokenCache:
    """Runs a user's task each time, as nothing else shows whether it has changed."""
    with scratch_folder(home) as staging:
        build(built := staging / "cache", recipe)
        folder = home / (recipe.key[:8] + _digest(built / MANIFEST_FILE)[:24])
        try:
            built.rename(folder)
        except OSError:
            if not TokenCache.is_at(folder):
                raise
            with contextlib.suppress(UserError):  # the same cache is there already, and may be in use
                return TokenCache(folder, verify_all=True)
            folder.rename(staging / "damaged")
            built.rename(folder)
    return TokenCache(folder)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_of_rows(documents: Iterable[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps(document).encode())
    return digest.hexdigest()
