"""The token cache: a folder of tokenized documents, read by range. It needs only NumPy.

Documents are stored whole and without special tokens, so one cache serves every row length.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from jaxtyping import Int

from t5x_ru.data import format_1
from t5x_ru.data.fetching import FetchedBlock, Fetcher
from t5x_ru.data.shards import StoredShard
from t5x_ru.errors import UserError
from t5x_ru.io.buckets import file_sizes, in_bucket
from t5x_ru.io.storage import read_versioned
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

FORMAT_VERSION = 2
MANIFEST_FILE, RECIPE_FILE = "token_cache.json", "recipe.json"
BLOCK_DOCUMENTS = 1024  # changing it would change the batches of runs that resume
_MOST_VERIFIED_AT_ONCE = 2 * 10**9  # bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    prefix: str = ""
    summaries: bool = True
    sentences: bool = False


class Shard(Protocol):
    def read(self, array: str, start: int, stop: int) -> Int[np.ndarray, "rows *columns"]: ...


class Block(NamedTuple):
    """This is neighbouring documents of one shard."""

    shard: Shard
    start: int
    stop: int

    def ends(self) -> Int[np.ndarray, "documents+1 3"]:
        return self.shard.read("documents", self.start, self.stop + 1)


@dataclasses.dataclass(frozen=True)
class CachedSplit:
    folder: Path
    with_summaries: bool
    shards: list[StoredShard]

    def __reduce__(self) -> tuple:
        """Another process gets none of the blocks that were fetched here."""
        return CachedSplit, (self.folder, self.with_summaries, self.shards)

    def __len__(self) -> int:
        return self.total("documents")

    def total(self, count: str) -> int:
        """Counts "documents", their "tokens", or the rows left out as "blank"."""
        return sum(shard.entry[count] for shard in self.shards)

    @property
    def digest(self) -> str:
        """Returns a digest of the tokens, however the source files were saved."""
        return hashlib.sha256("".join(shard.entry["digest"] for shard in self.shards).encode()).hexdigest()

    @functools.cached_property
    def blocks(self) -> list[Block]:
        blocks, remote = [], in_bucket(self.folder)
        for shard in self.shards:
            count = shard.entry["documents"]
            # Of equal size, so that the last is not too short to fill a row.
            bounds = np.linspace(0, count, -(-count // BLOCK_DOCUMENTS) + 1).round().astype(int).tolist()
            blocks += [
                Block(FetchedBlock(shard.read_narrow, *pair, self._fetcher) if remote else shard, *pair)
                for pair in itertools.pairwise(bounds)
            ]
        return blocks

    def expect(self, blocks: Iterable[int], only_tables: bool = False) -> None:
        """Says which blocks will soon be read. Those in a bucket start on their way."""
        if in_bucket(self.folder):
            self._fetcher.fetch_ahead(
                (cast(FetchedBlock, self.blocks[index].shard) for index in blocks), only_tables
            )

    @functools.cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher()

    def lengths(self) -> Int[np.ndarray, "documents 2"]:
        """Returns the length of each document and of its summary."""
        return np.concatenate([np.diff(block.ends()[:, :2], axis=0) for block in self.blocks])

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """Streams each document of a held-out split with its summaries."""
        return (example for shard in self.shards for example in shard.texts())


class TokenCache:
    def __init__(self, folder: Path, verify_all: bool = False) -> None:
        if not (folder / MANIFEST_FILE).is_file():
            raise UserError(f"The cache {folder} is not finished; run its `t5x-ru data cache` command again.")
        manifest = read_versioned(folder / MANIFEST_FILE, FORMAT_VERSION)
        self.folder = folder
        self.contents = Contents(**manifest["contents"])
        self.objective: dict[str, Any] | None = manifest["objective"]  # of the task that it was built from
        self.splits = {
            name: CachedSplit(
                folder,
                self.contents.summaries,
                [StoredShard(folder, entry, manifest["vocab_size"]) for entry in entries],
            )
            for name, entries in manifest["splits"].items()
        }
        shards, sizes = (
            [shard for split in self.splits.values() for shard in split.shards],
            file_sizes(folder),
        )
        for shard in shards:
            shard.require_sizes(sizes)
        # Damage that is found now costs no training. A larger cache is verified only as it is read.
        if verify_all or (not in_bucket(folder) and sum(sizes.values()) <= _MOST_VERIFIED_AT_ONCE):
            for shard in shards:
                verify_shard(shard, self.vocabulary, self.contents)

    def hashes(self, split: str) -> Int[np.ndarray, "documents"]:
        """Returns the hash of each document's text, for a cache with summaries."""
        return np.concatenate(
            [
                shard.read("hashes", 0, shard.entry["documents"])
                if shard.has_checksums
                else format_1.hashes_from_tokens(shard, self.vocabulary, self.contents.prefix)
                for shard in self.splits[split].shards
            ]
        )

    @staticmethod
    def is_at(path: Path) -> bool:
        """Tells whether the folder is a token cache, finished or not."""
        return (path / MANIFEST_FILE).is_file() or (path / RECIPE_FILE).is_file()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder / "vocabulary")


def verify_shard(shard: StoredShard, vocabulary: Vocabulary, contents: Contents) -> None:
    """Reads the whole shard, and raises `Damaged` unless it is as it was written."""
    shard.verify()
    if not shard.has_checksums:
        format_1.verify_digest(shard, vocabulary, contents.prefix, contents.sentences and contents.summaries)
