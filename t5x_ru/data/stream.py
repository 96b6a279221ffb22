"""The endless, shuffled sequence of training rows. A row depends only on its position and the seed.

Neighbouring examples form blocks, and a block is packed on its own, so its row count never changes.
Each epoch deals the blocks into windows and shuffles the rows of each. Any position is thus found
without reading what comes before it, and only one window's part of the cache is in use at a time.
"""

import functools

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Batch, Lengths, make_batch
from t5x_ru.data.cache import CachedSplit
from t5x_ru.data.packing import pack
from t5x_ru.text.framing import Framing

# Changing either would change the batches of runs that resume.
BLOCK_EXAMPLES, WINDOW_BLOCKS = 1024, 256


class RowStream:
    def __init__(
        self, split: CachedSplit, lengths: Lengths, framing: Framing, packed: bool, seed: int
    ) -> None:
        self.lengths = lengths
        self._split, self._framing, self._packed, self._seed = split, framing, packed, seed
        self._block = functools.lru_cache(2 * WINDOW_BLOCKS)(self._pack_block)
        self._epoch = functools.lru_cache(2)(self._deal_blocks)
        self._window = functools.lru_cache(2)(self._shuffle_window)
        blocks = range(-(-len(split) // BLOCK_EXAMPLES))
        self._block_rows = np.array([len(self._block(block)) for block in blocks])
        self.rows_per_epoch = int(self._block_rows.sum())

    def batch(self, start: int, count: int) -> Batch:
        rows = [self.examples_at(position) for position in range(start, start + count)]
        examples = [[self._framing.around(self._split[index], self.lengths) for index in row] for row in rows]
        return make_batch(examples, self.lengths)

    def examples_at(self, position: int) -> list[int]:
        """The indices of the examples in a row."""
        epoch, offset = divmod(position, self.rows_per_epoch)
        _, starts = self._epoch(epoch)
        window = int(np.searchsorted(starts, offset, side="right")) - 1
        return self._window(epoch, window)[offset - starts[window]]

    def _pack_block(self, block: int) -> list[list[int]]:
        first = block * BLOCK_EXAMPLES
        sizes = np.minimum(
            self._split.lengths[first : first + BLOCK_EXAMPLES] + self._framing.sizes, self.lengths
        )
        rows = pack(sizes, self.lengths) if self._packed else [[index] for index in range(len(sizes))]
        return [[first + index for index in row] for row in rows]

    def _deal_blocks(self, epoch: int) -> tuple[list[Int[np.ndarray, "blocks"]], Int[np.ndarray, "windows"]]:
        """The blocks of each window, and the row at which it starts."""
        order = self._permutation(len(self._block_rows), epoch)
        windows = np.array_split(order, -(-len(order) // WINDOW_BLOCKS))
        return windows, np.cumsum([0] + [self._block_rows[blocks].sum() for blocks in windows[:-1]])

    def _shuffle_window(self, epoch: int, window: int) -> list[list[int]]:
        rows = [row for block in self._epoch(epoch)[0][window].tolist() for row in self._block(block)]
        return [rows[index] for index in self._permutation(len(rows), epoch, 1 + window)]

    def _permutation(self, size: int, *place: int) -> Int[np.ndarray, "size"]:
        # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
        return np.argsort(np.random.PCG64([self._seed, *place]).random_raw(size), kind="stable")
