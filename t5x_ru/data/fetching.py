"""Reads a token cache in a bucket. A request for each example would be far too slow, so blocks come whole."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool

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
_TABLES = ("documents", "sentences")  # these hold ends, so one row more
_KEPT_BLOCKS = 768  # three windows: the one in use, the next, and the last, which a batch may straddle
_REQUESTS = 16


class Fetcher:
    """Keeps the blocks last used, and fetches those to come in the background."""

    def __init__(self) -> None:
        self.held = functools.lru_cache(_KEPT_BLOCKS)(_Held)
        self.arrays_in_use: set[str] = set()

    def fetch_ahead(self, blocks: Iterable["FetchedBlock"], only_tables: bool = False) -> None:
        """Starts fetching the arrays asked for so far. A failure is left to the read that needs the block."""
        for block in blocks:
            for array in self.arrays_in_use.intersection(
                _TABLES if only_tables else _INDEXED_BY.keys() | _TABLES
            ):
                _pool().apply_async(self.held(block).part, [array])


@functools.cache
def _pool() -> ThreadPool:
    """Returns a thread pool whose queue, unlike an executor's, does not delay an exit."""
    return ThreadPool(_REQUESTS)


@dataclasses.dataclass(frozen=True)
class FetchedBlock:
    """This is a shard as far as the documents from `start` to `stop` reach."""

    source: Callable[[str, int, int], Rows]
    start: int
    stop: int
    fetcher: Fetcher

    def read(self, array: str, start: int, stop: int) -> Rows:
        self.fetcher.arrays_in_use.add(array)
        first, values = self.fetcher.held(self).part(array)
        return values[start - first : stop - first].astype(np.int64)


class _Held:
    def __init__(self, block: FetchedBlock) -> None:
        self._block, self._lock = block, threading.RLock()
        self._parts: dict[str, tuple[int, Rows]] = {}

    def part(self, array: str) -> tuple[int, Rows]:
        """Returns the block's rows of an array, and the place of the first. They are fetched once."""
        with self._lock:
            if array not in self._parts:
                start, stop = self._block.start, self._block.stop
                if array in _INDEXED_BY:
                    table, column = _INDEXED_BY[array]
                    start, stop = self.part(table)[1][[0, -1], column].tolist()
                self._parts[array] = start, self._block.source(array, start, stop + (array in _TABLES))
            return self._parts[array]
