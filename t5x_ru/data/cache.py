"""The token cache: a folder of tokenized examples with random access. It needs only NumPy to read.

Each shard of a split is one array of tokens, in which every example's inputs are followed by its
targets, and one array of their lengths. Examples are stored whole and without special tokens, so one
cache serves every sequence length. Splits other than train keep their text too, for scoring.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example
from t5x_ru.errors import UserError
from t5x_ru.storage import read_versioned, write_json
from t5x_ru.text.framing import Tokens
from t5x_ru.text.splits import TRAIN
from t5x_ru.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
MANIFEST_FILE = "token_cache.json"
_SHARD_TOKENS = 1 << 26


class Document(NamedTuple):
    text: str
    summary: str
    inputs: Tokens
    targets: Tokens


@dataclasses.dataclass(frozen=True)
class CachedSplit:
    folder: Path
    shards: list[dict[str, Any]]  # each with its name and its number of examples
    digest: str  # of the tokens, however the source files were saved
    blank: int  # rows left out for an empty text or summary

    def __len__(self) -> int:
        return sum(shard["examples"] for shard in self.shards)

    def __getitem__(self, index: int) -> Example:
        number = int(np.searchsorted(self._first_examples, index, side="right")) - 1
        tokens, bounds = self._arrays[number]
        start, middle, stop = bounds[2 * (index - self._first_examples[number]) :][:3]
        return tokens[start:middle], tokens[middle:stop]

    @functools.cached_property
    def lengths(self) -> Int[np.ndarray, "examples 2"]:
        """Of inputs and targets, without special tokens."""
        return np.concatenate([np.diff(bounds).reshape(-1, 2) for _, bounds in self._arrays])

    def texts(self) -> Iterator[tuple[str, str]]:
        for shard in self.shards:
            with (self.folder / f"{shard['name']}.texts.jsonl").open(encoding="utf-8") as file:
                yield from (tuple(json.loads(line)) for line in file)

    @functools.cached_property
    def _first_examples(self) -> Int[np.ndarray, "shards"]:
        return np.cumsum([0] + [shard["examples"] for shard in self.shards[:-1]])

    @functools.cached_property
    def _arrays(self) -> list[tuple[Int[np.ndarray, "tokens"], Int[np.ndarray, "bounds"]]]:
        return [
            (
                np.load(self.folder / f"{shard['name']}.tokens.npy", mmap_mode="r"),
                np.cumsum(np.append(0, np.load(self.folder / f"{shard['name']}.lengths.npy"))),
            )
            for shard in self.shards
        ]


class TokenCache:
    def __init__(self, folder: Path) -> None:
        manifest = read_versioned(folder / MANIFEST_FILE, FORMAT_VERSION)
        for name, size in manifest["files"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise UserError(f"{folder / name} is missing or cut off; copy or build {folder} anew.")
        self.folder = folder
        self.prefix: str = manifest["prefix"]
        self.splits = {name: CachedSplit(folder, **split) for name, split in manifest["splits"].items()}

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / MANIFEST_FILE).is_file()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder / "vocabulary")


def write_cache(
    folder: Path, splits: Mapping[str, Iterable[Document]], vocabulary: Vocabulary, prefix: str
) -> None:
    dtype = np.dtype("<u2" if vocabulary.size <= 1 << 16 else "<u4")
    entries = {name: _write_split(folder, name, documents, dtype) for name, documents in splits.items()}
    vocabulary.save(folder / "vocabulary")
    files = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
    manifest = {"prefix": prefix, "vocabulary": vocabulary.fingerprint, "splits": entries, "files": files}
    write_json(folder / MANIFEST_FILE, {"format_version": FORMAT_VERSION, **manifest})


def _write_split(folder: Path, split: str, documents: Iterable[Document], dtype: np.dtype) -> dict[str, Any]:
    shards: list[dict[str, Any]] = []
    sequences: list[np.ndarray] = []
    texts: list[str] = []
    digest, blank, size = hashlib.sha256(), 0, 0

    def flush() -> None:
        name = f"{split}-{len(shards):05}"
        np.save(folder / f"{name}.tokens.npy", np.concatenate(sequences))
        np.save(folder / f"{name}.lengths.npy", np.array([*map(len, sequences)], "<u4").reshape(-1, 2))
        if texts:
            (folder / f"{name}.texts.jsonl").write_text("".join(texts), encoding="utf-8")
        shards.append({"name": name, "examples": len(sequences) // 2})
        sequences.clear()
        texts.clear()

    for document in documents:
        if not (document.text.strip() and document.summary.strip()):
            blank += 1
            continue
        for tokens in document.inputs, document.targets:
            sequences.append(np.asarray(tokens, dtype))
            digest.update(len(tokens).to_bytes(4) + sequences[-1].tobytes())
            size += len(tokens)
        if split != TRAIN:
            texts.append(json.dumps([document.text, document.summary], ensure_ascii=False) + "\n")
        if size >= _SHARD_TOKENS:
            flush()
            size = 0
    if sequences:
        flush()
    return {"shards": shards, "digest": digest.hexdigest(), "blank": blank}
