"""Turns documents into the arrays of a shard, a chunk at a time and on all cores."""

import collections
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from loky import ProcessPoolExecutor

from t5x_ru.data.cache import Contents
from t5x_ru.io.processes import count_cores, start_worker_process
from t5x_ru.text.analysis import analyse
from t5x_ru.text.hashes import hash_texts
from t5x_ru.text.tokenizers.beginnings import without_prefix
from t5x_ru.text.tokenizers.templates import Tokens
from t5x_ru.text.tokenizers.tokenizer_files import TokenizerSpec
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

_CHUNK_CHARACTERS = 500_000
_CHUNKS_BEFORE_POOL = 4  # workers take seconds to start, which a small file does not repay


class Document(NamedTuple):
    text: str
    summary: str = ""
    tokens: tuple[Tokens, Tokens] | None = None  # if the task has made them itself
    other_summaries: Sequence[str] = ()  # further references, which only scoring uses


class Chunk(NamedTuple):
    """A chunk is encoded documents. Its tables hold lengths, whose running sums are a shard's tables."""

    arrays: dict[str, Int[np.ndarray, "rows *columns"]]
    rows: int  # of the source, blank ones included

    def read(self, array: str, start: int, stop: int) -> Int[np.ndarray, "rows *columns"]:
        """Makes the chunk a shard of its own."""
        values = self.arrays[array]
        return (np.pad(values, ((1, 0), (0, 0))).cumsum(0) if values.ndim > 1 else values)[start:stop]


def is_blank(document: Document, contents: Contents) -> bool:
    return not document.text.strip() or (contents.summaries and not document.summary.strip())


def encode(documents: list[Document], vocabulary: Vocabulary, contents: Contents) -> Chunk:
    kept = [document for document in documents if not is_blank(document, contents)]
    texts = [without_prefix(document.text, contents.prefix) for document in kept]
    inputs: list[Tokens]
    targets: list[Tokens] = [[]] * len(kept)
    analyses = []
    if given := [document.tokens for document in kept if document.tokens]:
        inputs, targets = [pair[0] for pair in given], [pair[1] for pair in given]
        vocabulary.require_rows(_joined([*inputs, *targets]), "An example of the task")
    elif contents.sentences:
        located = vocabulary.locate_each(texts)
        inputs = [ids for ids, _ in located]
        analyses = [analyse(text, starts) for text, (_, starts) in zip(texts, located, strict=True)]
    else:
        inputs = list(vocabulary.encode_documents(texts, contents.prefix))
    if contents.summaries and not given:
        targets = [*vocabulary.encode_summaries([document.summary for document in kept], texts)]
    counts = [len(sentences) for sentences, _ in analyses] or [0] * len(kept)
    arrays = {
        "inputs": _joined(inputs),
        "targets": _joined(targets),
        "documents": np.array([[*map(len, inputs)], [*map(len, targets)], counts], int).T,
        "sentences": _joined(sentences.ravel() for sentences, _ in analyses).reshape(-1, 2),
        "stems": _joined(stems for _, stems in analyses),
        "hashes": hash_texts(document.text for document in kept if contents.summaries),
    }
    return Chunk(arrays, len(documents))


def in_chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        size += len(document.text) + len(document.summary) + 50
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Encoder:
    """Encodes chunks in order. The tokenizer has threads of its own; sentences take processes."""

    def __init__(self, vocabulary: Vocabulary, contents: Contents, cores: int | None = None) -> None:
        self._vocabulary, self._contents = vocabulary, contents
        self._cores = cores or count_cores()
        self._pool: ProcessPoolExecutor | None = None
        self._seen = 0

    def __call__(self, documents: Iterable[Document]) -> Iterator[tuple[list[Document], Chunk]]:
        running: collections.deque[tuple[list[Document], Future[Chunk]]] = collections.deque()
        for chunk in in_chunks(documents):
            self._seen += 1
            if not self._contents.sentences or self._seen <= _CHUNKS_BEFORE_POOL or self._cores == 1:
                yield chunk, encode(chunk, self._vocabulary, self._contents)
                continue
            # A fork would copy locks without their threads, and a spawn would run the caller's script again.
            self._pool = self._pool or ProcessPoolExecutor(
                self._cores, initializer=_start_worker, initargs=(self._vocabulary.spec, os.getpid())
            )
            running.append((chunk, self._pool.submit(_work, chunk, self._contents)))
            if len(running) > 2 * self._cores:
                oldest, result = running.popleft()
                yield oldest, result.result()
        yield from ((chunk, result.result()) for chunk, result in running)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)


_worker_vocabulary: Vocabulary


def _start_worker(spec: TokenizerSpec, parent: int) -> None:
    global _worker_vocabulary
    start_worker_process(parent)
    _worker_vocabulary = Vocabulary(spec)


def _work(documents: list[Document], contents: Contents) -> Chunk:
    return encode(documents, _worker_vocabulary, contents)


def _joined(parts: Iterable[Tokens]) -> Int[np.ndarray, "length"]:
    return np.concatenate([np.zeros(0, np.int32), *(np.asarray(part, np.int32) for part in parts)])
