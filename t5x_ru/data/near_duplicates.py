"""Finds documents that are copies of each other, or nearly (Barz and Denzler, arXiv 1902.00423).

Similarity is the Jaccard index of two documents' runs of three words. MinHash only proposes the pairs
to compare, so every similarity is exact and no pair is below the threshold.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32, UInt64

from t5x_ru.data import minhash
from t5x_ru.data.corpus_index import CorpusIndex
from t5x_ru.data.workers import Workers
from t5x_ru.io.buckets import read_range

MOST_COMPARED = 16  # for a document, in a band; all the pairs of a thousand copies would say no more
_PAIRS_AT_ONCE = 1 << 16


class Pair(NamedTuple):
    first: int
    second: int
    similarity: float


def find_near_duplicates(
    index: CorpusIndex,
    threshold: float,
    folder: Path,
    workers: Workers,
    among: Int[np.ndarray, "rows"] | None = None,
) -> list[Pair]:
    """Returns pairs of rows, the closest first. In a large family, each is paired with the earliest few."""

    def propose(band: int) -> None:
        keys = index.band(band)
        rows = np.flatnonzero(keys) if among is None else among
        (folder / f"band-{band}").write_bytes(_agreeing(keys[rows], rows, len(index)).astype("<i8").tobytes())

    bands, codes = range(minhash.count_bands(minhash.band_width(threshold))), np.zeros(0, np.int64)
    workers.run("Comparing signatures", propose, bands)
    for band in bands:
        codes = np.union1d(codes, np.frombuffer((folder / f"band-{band}").read_bytes(), "<i8"))
    (folder / "proposed").write_bytes(codes.astype("<i8").tobytes())
    count = len(codes)

    def compare(start: int) -> None:
        own = np.frombuffer(
            read_range(str(folder / "proposed"), 8 * start, 8 * min(start + _PAIRS_AT_ONCE, count)), "<i8"
        )
        shingles = functools.lru_cache(2)(index.shingles)
        found = [_similarity(*map(shingles, divmod(code, len(index)))) for code in own.tolist()]
        (folder / f"similarities-{start}").write_bytes(np.array(found, "<f8").tobytes())

    workers.run("Comparing documents", compare, starts := range(0, count, _PAIRS_AT_ONCE))
    similarities = np.frombuffer(
        b"".join((folder / f"similarities-{start}").read_bytes() for start in starts), "<f8"
    )
    close = similarities >= threshold
    pairs = map(
        Pair, *(part.tolist() for part in (*np.divmod(codes[close], len(index)), similarities[close]))
    )
    return closest_first(list(pairs))


def closest_first(pairs: list[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: (-pair.similarity, pair))


def _agreeing(
    keys: UInt64[np.ndarray, "rows"], rows: Int[np.ndarray, "rows"], size: int
) -> Int[np.ndarray, "pairs"]:
    """Returns the pairs of rows with the same key, each as first * size + second."""
    order = np.argsort(keys, kind="stable")
    keys, rows = keys[order], rows[order]
    later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    first, found = np.searchsorted(keys, keys[later]), [np.zeros(0, np.int64)]
    for rank in range(MOST_COMPARED):
        has = first + rank < later
        found.append(rows[first[has] + rank] * size + rows[later[has]])
    return np.concatenate(found)


def _similarity(first: UInt32[np.ndarray, "first"], second: UInt32[np.ndarray, "second"]) -> float:
    shared = len(np.intersect1d(first, second, assume_unique=True))
    return shared / (len(first) + len(second) - shared)
