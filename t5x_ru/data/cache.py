"""The token cache: a folder of tokenized documents, read by range. It needs only NumPy.

Documents are stored whole and without special tokens, so one cache serves every row length. A shard
is a few flat, little-endian arrays, a file each:

    inputs, targets   the tokens of the documents, and of their summaries if the cache has those
    documents         a row of zeros, then where each document ends in inputs, targets and sentences
    sentences         a row of zeros, then where each sentence ends in inputs and stems
    stems             a number for each word's stem, which holds within its document

Held-out splits with summaries keep their text too, for scoring.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from jaxtyping import Int

from t5x_ru.buckets import file_sizes, in_bucket, read_range
from t5x_ru.data.fetching import FetchedBlock, Fetcher
from t5x_ru.errors import UserError
from t5x_ru.storage import read_versioned
from t5x_ru.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
MANIFEST_FILE, RECIPE_FILE = "token_cache.json", "recipe.json"
BLOCK_DOCUMENTS = 1024  # changing it would change the batches of runs that resume
COLUMNS = {"documents": 3, "sentences": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    prefix: str = ""
    summaries: bool = True
    sentences: bool = False


class Shard(Protocol):
    def read(self, array: str, start: int, stop: int) -> Int[np.ndarray, "rows *columns"]: ...


def stored_type(array: str, vocab_size: int) -> np.dtype:
    narrow = array == "stems" or (array not in COLUMNS and vocab_size <= 1 << 16)
    return np.dtype("<u2" if narrow else "<u4")


@dataclasses.dataclass(frozen=True)
class StoredShard:
    stem: Path  # of its files
    vocab_size: int

    def read(self, array: str, start: int, stop: int) -> Int[np.ndarray, "rows *columns"]:
        return self.read_narrow(array, start, stop).astype(np.int64)

    def read_narrow(self, array: str, start: int, stop: int) -> Int[np.ndarray, "rows *columns"]:
        """In the stored type."""
        dtype, width = stored_type(array, self.vocab_size), COLUMNS.get(array, 1)
        size = width * dtype.itemsize
        values = np.frombuffer(read_range(f"{self.stem}.{array}", int(start) * size, int(stop) * size), dtype)
        return values.reshape(-1, width) if width > 1 else values


class Block(NamedTuple):
    """Neighbouring documents of one shard."""

    shard: Shard
    start: int
    stop: int

    def ends(self) -> Int[np.ndarray, "documents+1 3"]:
        return self.shard.read("documents", self.start, self.stop + 1)


@dataclasses.dataclass(frozen=True)
class CachedSplit:
    folder: Path
    vocab_size: int
    with_summaries: bool
    shards: list[dict[str, Any]]  # each with its name, its counts and the digest of its tokens

    def __len__(self) -> int:
        return self.total("documents")

    def total(self, count: str) -> int:
        """Of "documents", their "tokens", or rows left out as "blank"."""
        return sum(shard[count] for shard in self.shards)

    @property
    def digest(self) -> str:
        """Of the tokens, however the source files were saved."""
        return hashlib.sha256("".join(shard["digest"] for shard in self.shards).encode()).hexdigest()

    @functools.cached_property
    def blocks(self) -> list[Block]:
        blocks, remote = [], in_bucket(self.folder)
        for entry in self.shards:
            shard, count = StoredShard(self.folder / entry["name"], self.vocab_size), entry["documents"]
            # Of equal size, so that the last is not too short to fill a row.
            bounds = np.linspace(0, count, -(-count // BLOCK_DOCUMENTS) + 1).round().astype(int).tolist()
            blocks += [
                Block(FetchedBlock(shard.read_narrow, *pair, self._fetcher) if remote else shard, *pair)
                for pair in itertools.pairwise(bounds)
            ]
        return blocks

    def expect(self, blocks: Iterable[int]) -> None:
        """Says which blocks will soon be read. Those in a bucket start on their way."""
        if in_bucket(self.folder):
            self._fetcher.fetch_ahead(cast(FetchedBlock, self.blocks[index].shard) for index in blocks)

    @functools.cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher()

    def lengths(self) -> Int[np.ndarray, "documents 2"]:
        """Of each document and its summary."""
        return np.concatenate([np.diff(block.ends()[:, :2], axis=0) for block in self.blocks])

    def texts(self) -> Iterator[tuple[str, str]]:
        for shard in self.shards:
            with (self.folder / f"{shard['name']}.texts").open("rb") as file:
                yield from (tuple(json.loads(line)) for line in file)


class TokenCache:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST_FILE).is_file():
            raise UserError(f"The cache {folder} is not finished; run its `t5x-ru data cache` command again.")
        manifest = read_versioned(folder / MANIFEST_FILE, FORMAT_VERSION)
        self.folder = folder
        self.contents = Contents(**manifest["contents"])
        self.objective: dict[str, Any] | None = manifest["objective"]  # of the task that it was built from
        self.splits = {
            name: CachedSplit(folder, manifest["vocab_size"], self.contents.summaries, shards)
            for name, shards in manifest["splits"].items()
        }
        sizes = file_sizes(folder)
        for shard in (shard for split in self.splits.values() for shard in split.shards):
            for array, size in shard["bytes"].items():
                if sizes.get(name := f"{shard['name']}.{array}") != size:
                    raise UserError(f"{folder / name} is missing or cut off; copy or build {folder} anew.")

    @staticmethod
    def is_at(path: Path) -> bool:
        """Finished or not."""
        return (path / MANIFEST_FILE).is_file() or (path / RECIPE_FILE).is_file()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder / "vocabulary")
