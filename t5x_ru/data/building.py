"""Builds a token cache in place, so that a build can be stopped, resumed, and shared between machines.

Each file of the source becomes one shard or more. A shard counts once its own small JSON file is
there, and the cache once its manifest is, which whoever finishes last writes.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from t5x_ru.data.cache import FORMAT_VERSION, MANIFEST_FILE, RECIPE_FILE, Contents, verify_shard
from t5x_ru.data.checksums import CHECKSUMS, ChecksumWriter
from t5x_ru.data.encoding import Chunk, Document, Encoder, is_blank
from t5x_ru.data.shards import ARRAYS, COLUMNS, StoredShard, stored_type
from t5x_ru.data.workers import Workers
from t5x_ru.errors import Damaged, UserError
from t5x_ru.io.buckets import file_sizes, in_bucket, names_in
from t5x_ru.io.progress import progress_bar
from t5x_ru.io.readers.splits import TRAIN
from t5x_ru.io.storage import read_json, write_json
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

_SHARD_TOKENS = 1 << 25
_KEY_VERSION = 1  # it outlasts a change of format, so that an unfinished build goes on

log = logging.getLogger(__name__)


class SourceFile(NamedTuple):
    split: str
    number: int  # within the split
    documents: Callable[[], Iterable[Document]]
    check: Callable[[], None] | None = None  # raises if the file is faulty, far sooner than encoding it would
    identity: Any = None  # JSON that changes whenever its text would, if that can be known


@dataclasses.dataclass(frozen=True)
class Recipe:
    files: Sequence[SourceFile]
    identity: Any  # JSON that changes whenever the files' text would; None if that cannot be known
    vocabulary: Vocabulary
    contents: Contents
    objective: Any = None

    @property
    def key(self) -> str:
        return self._key_of(self.identity, [file.split for file in self.files])

    @property
    def record(self) -> dict[str, Any]:
        """Returns what its cache's `recipe.json` holds. Files with the same key have the same shards."""
        keys = {
            _file_name(file): self._key_of(file.identity) for file in self.files if file.identity is not None
        }
        return {"key": self.key, "files": keys if len(keys) == len(self.files) else {}}

    def _key_of(self, *identity: Any) -> str:
        parts = [_KEY_VERSION, *identity, self.vocabulary.fingerprint, dataclasses.asdict(self.contents)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def build(folder: Path, recipe: Recipe, part: int = 0, parts: int = 1, workers: Workers | None = None) -> int:
    """Builds what one of `parts` shares of the files lacks. Returns how many files are still to do.

    A finished cache is verified, and its damaged shards are built again. `workers` build the files
    elsewhere; without them, this machine does, on all its cores.
    """
    _claim(folder, recipe)
    share = recipe.files[part::parts]
    if (folder / MANIFEST_FILE).is_file():
        _discard_damaged(folder, share, recipe)
    share = [file for file, shards in zip(share, _survey(folder, share), strict=True) if not _is_done(shards)]
    if workers:
        workers.run(
            "Tokenizing files", functools.partial(_build_on_worker, folder, recipe, share), range(len(share))
        )
    else:
        for check in filter(None, (file.check for file in share)):
            check()
        with (
            contextlib.closing(Encoder(recipe.vocabulary, recipe.contents)) as encoder,
            progress_bar("Tokenizing files", len(share)) as advance,
        ):
            for file in share:
                _build_file(folder, file, recipe, encoder, advance)
                advance(1)

    shards = _survey(folder, recipe.files)
    if missing := sum(not _is_done(entries) for entries in shards):
        return missing
    splits: dict[str, list[dict[str, Any]]] = {}
    for file, entries in zip(recipe.files, shards, strict=True):
        splits.setdefault(file.split, []).extend(entries)
    if old := sum(CHECKSUMS not in entry["bytes"] for entries in shards for entry in entries):
        log.warning(
            "%d shards of %s are of format 1. They keep their tokens, and have no checksums; a new folder "
            "would get the data as it is read today.",
            *(old, folder),
        )
    recipe.vocabulary.save(folder / "vocabulary")
    about = {"contents": dataclasses.asdict(recipe.contents), "objective": recipe.objective}
    write_json(
        folder / MANIFEST_FILE,
        {"format_version": FORMAT_VERSION, **about, "vocab_size": recipe.vocabulary.size, "splits": splits},
    )
    return 0


def link_shards(folder: Path, recipe: Recipe, others: Iterable[Path]) -> None:
    """Takes the finished files that other local caches have in common with this one, as hard links."""
    keys = recipe.record["files"]
    for other in others:
        # Whatever cannot be linked is built.
        with contextlib.suppress(OSError, UserError):
            theirs = read_json(other / RECIPE_FILE).get("files", {})
            same = [
                file
                for file in recipe.files
                if (name := _file_name(file)) in keys and keys[name] == theirs.get(name)
            ]
            for file, entries in zip(same, _survey(other, same), strict=True):
                for entry in entries if _is_done(entries) and not _finished_shards(folder, file) else ():
                    for suffix in *entry["bytes"], "json":
                        os.link(other / f"{entry['name']}.{suffix}", folder / f"{entry['name']}.{suffix}")
    _discard_damaged(folder, recipe.files, recipe)


def _claim(folder: Path, recipe: Recipe) -> None:
    """Marks the folder as this recipe's. It may hold more or fewer files of the same data already."""
    # Listed first: the recipe is written before anything else, so what another builder adds comes with it.
    occupied, ours = any(not name.startswith(".") for name in names_in(folder)), recipe.record
    if not (folder / RECIPE_FILE).is_file():
        if occupied:
            raise UserError(f"{folder} already exists; choose a new folder for the cache.")
        write_json(folder / RECIPE_FILE, ours)
    if (theirs := read_json(folder / RECIPE_FILE)).get("key") == ours["key"]:
        return
    fewer, more = sorted([theirs.get("files", {}), ours["files"]], key=len)
    if not (fewer and fewer.items() <= more.items()):
        raise UserError(f"{folder} is a cache of other data, or with other settings; choose a new folder.")
    log.warning(
        "%s keeps its shards, and now holds other files. To resume a run on it, repeat the earlier command.",
        folder,
    )
    (folder / MANIFEST_FILE).unlink(missing_ok=True)
    write_json(folder / RECIPE_FILE, ours | {"files": more})


def _file_name(file: SourceFile) -> str:
    return f"{file.split}-{file.number:05}"


def _shard_name(file: SourceFile, index: int) -> str:
    return f"{_file_name(file)}-{index:03}"


def _finished_shards(folder: Path, file: SourceFile) -> list[dict[str, Any]]:
    """Lists the entries of a file's shards, up to the first that is missing or cannot be read."""
    entries: list[dict[str, Any]] = []
    with contextlib.suppress(FileNotFoundError, UserError):
        while not _is_done(entries):
            entries.append(read_json(folder / f"{_shard_name(file, len(entries))}.json"))
    return entries


def _discard_damaged(folder: Path, files: Sequence[SourceFile], recipe: Recipe) -> None:
    """Makes each damaged shard count as unfinished, with the later shards of its file."""
    finished, sizes = _survey(folder, files), file_sizes(folder)  # in this order, as another may be building
    for entries in finished:
        for index, entry in enumerate(entries):
            try:
                (shard := StoredShard(folder, entry, recipe.vocabulary.size)).require_sizes(sizes)
                verify_shard(shard, recipe.vocabulary, recipe.contents)
            except Damaged as error:
                log.warning("%s. It is built again.", error.cause)
                for later in entries[index:]:
                    (folder / f"{later['name']}.json").unlink(missing_ok=True)
                break


def _survey(folder: Path, files: Sequence[SourceFile]) -> list[list[dict[str, Any]]]:
    """Returns the finished shards of each file. There may be thousands, each a request away."""
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lambda file: _finished_shards(folder, file), files))


def _is_done(shards: list[dict[str, Any]]) -> bool:
    return bool(shards) and shards[-1]["last"]


def _build_on_worker(folder: Path, recipe: Recipe, files: Sequence[SourceFile], number: int) -> None:
    """Builds one file on one core, since a runner has a worker for each."""
    _build_file(
        folder,
        files[number],
        recipe,
        Encoder(recipe.vocabulary, recipe.contents, cores=1),
        lambda *_, **__: None,
    )


def _build_file(folder: Path, file: SourceFile, recipe: Recipe, encoder: Encoder, advance: Callable) -> None:
    # In a bucket, two builders of one file would write the same objects, each whole.
    lock = folder / f".{file.split}-{file.number}.lock"
    with contextlib.nullcontext() if in_bucket(folder) else filelock.FileLock(lock):
        _add_shards(folder, file, recipe, encoder, advance)


def _add_shards(folder: Path, file: SourceFile, recipe: Recipe, encoder: Encoder, advance: Callable) -> None:
    shards = _finished_shards(folder, file)
    if _is_done(shards):
        return
    done = sum(shard["documents"] + shard["blank"] for shard in shards)

    def chunks() -> Iterator[tuple[list[Document], Chunk]]:
        rows = done
        for documents, chunk in encoder(itertools.islice(file.documents(), done, None)):
            rows += chunk.rows
            advance(0, status=f"{file.split}: {rows:,} documents")
            yield documents, chunk

    stream = chunks()
    while not _is_done(shards):
        name = _shard_name(file, len(shards))
        shards.append(
            _write_shard(folder / name, stream, recipe, recipe.contents.summaries and file.split != TRAIN)
        )
        write_json(folder / f"{name}.json", shards[-1])


def _write_shard(
    stem: Path, chunks: Iterator[tuple[list[Document], Chunk]], recipe: Recipe, keep_text: bool
) -> dict[str, Any]:
    """Takes chunks until the shard is full or they run out."""
    ends = {table: np.zeros((1, width), int) for table, width in COLUMNS.items()}
    digest, count, rows, last = hashlib.sha256(), 0, 0, True
    with contextlib.ExitStack() as stack:
        for name in *ARRAYS, CHECKSUMS:
            if not in_bucket(stem):  # another cache may have a link to it
                (stem.parent / f"{stem.name}.{name}").unlink(missing_ok=True)
        files = {
            array: ChecksumWriter(stack.enter_context((stem.parent / f"{stem.name}.{array}").open("wb")))
            for array in ARRAYS
        }

        def append(array: str, values: np.ndarray) -> None:
            content = values.astype(stored_type(array, recipe.vocabulary.size)).tobytes()
            files[array].write(content)

        for table, zeros in ends.items():
            append(table, zeros)
        for documents, chunk in chunks:
            for array, values in chunk.arrays.items():
                if array in ends and len(values):
                    values = ends[array] = ends[array][-1] + values.cumsum(0)
                append(array, values)
            # Not of the sentences, so that the same tokens are the same data with or without them.
            for values in chunk.arrays["documents"][:, :2], chunk.arrays["inputs"], chunk.arrays["targets"]:
                digest.update(values.astype("<u4").tobytes())
            for document in documents if keep_text else ():
                if not is_blank(document, recipe.contents):
                    line = [document.text, document.summary, *document.other_summaries]
                    files["texts"].write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
            count, rows = count + len(chunk.arrays["documents"]), rows + chunk.rows
            if ends["documents"][-1, 0] >= _SHARD_TOKENS:
                last = False
                break
    checksums = np.array([one for file in files.values() for one in file.checksums], "<u4").tobytes()
    (stem.parent / f"{stem.name}.{CHECKSUMS}").write_bytes(checksums)
    sizes = {array: file.size for array, file in files.items()} | {CHECKSUMS: len(checksums)}
    counts = {"documents": count, "blank": rows - count, "tokens": int(ends["documents"][-1, 0])}
    return {"name": stem.name, **counts, "digest": digest.hexdigest(), "bytes": sizes, "last": last}
