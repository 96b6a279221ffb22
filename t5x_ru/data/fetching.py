"""Reads a token cache in a bucket. A request for each example would be far too slow, so blocks come whole."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

Rows = Int[np.ndarray, "rows *columns"]
# Where a block's range of each array is found: a table, and its column.
_INDEXED_BY = {
    "inputs": ("documents", 0),
    "targets": ("documents", 1),
    "sentences": ("documents", 2),
    "stems": ("sentences", 1),
}
_KEPT_BLOCKS = 768  # three windows: the one in use, the next, and the last, which a batch may straddle
_REQUESTS = 16


class Fetcher:
    """Keeps the blocks last used, and fetches those to come in the background."""

    def __init__(self) -> None:
        self.parts = functools.lru_cache(_KEPT_BLOCKS * (1 + len(_INDEXED_BY)))(FetchedBlock.fetch)
        self.arrays_in_use: set[str] = set()
        self._pool = ThreadPoolExecutor(_REQUESTS)

    def fetch_ahead(self, blocks: Iterable["FetchedBlock"]) -> None:
        """Of the arrays asked for so far. A failure is left to the read that needs the block."""
        for block in blocks:
            for array in list(self.arrays_in_use):
                self._pool.submit(self.parts, block, array)


@dataclasses.dataclass(frozen=True)
class FetchedBlock:
    """A shard as far as the documents from `start` to `stop` reach."""

    source: Callable[[str, int, int], Rows]
    start: int
    stop: int
    fetcher: Fetcher

    def read(self, array: str, start: int, stop: int) -> Rows:
        self.fetcher.arrays_in_use.add(array)
        first, values = self.fetcher.parts(self, array)
        return values[start - first : stop - first].astype(np.int64)

    def fetch(self, array: str) -> tuple[int, Rows]:
        start, stop = self.start, self.stop
        if array in _INDEXED_BY:
            table, column = _INDEXED_BY[array]
            start, stop = self.fetcher.parts(self, table)[1][[0, -1], column].tolist()
        is_table = array in ("documents", "sentences")  # these hold ends, so one row more
        return start, self.source(array, start, stop + is_table)
