"""The endless, shuffled sequence of a split's rows. A row depends only on its position and the seed.

Neighbouring documents form blocks, and a block is packed on its own, so its row count never changes.
Each epoch deals the blocks into windows and shuffles the rows of each. A position is found from the
stored lengths of the windows up to it, and only one window's part of the cache is in use at a time.
"""

import bisect
import functools

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example
from t5x_ru.data.cache import CachedSplit
from t5x_ru.data.packing import pack
from t5x_ru.data.views import Keys, View

WINDOW_BLOCKS = 256  # changing it would change the batches of runs that resume


class RowStream:
    def __init__(self, split: CachedSplit, view: View, packed: bool, seed: list[int]) -> None:
        self._blocks, self._view, self._packed, self._seed = split.blocks, view, packed, seed
        self._block = functools.lru_cache(2 * WINDOW_BLOCKS)(self._pack_block)
        self._count = functools.cache(lambda block: len(self._block(block)[1]) - 1)
        self._epoch = functools.lru_cache(2)(self._deal_blocks)
        self._window = functools.lru_cache(2)(self._shuffle_window)
        self._total: int | None = None  # rows of an epoch, once one has been gone through
        first = self._epoch(0)[0][0] if self._blocks else []
        # Exact for a split of one window, and otherwise judged by the first.
        self.rows_per_epoch = sum(map(self._count, first)) * len(self._blocks) // max(len(first), 1)

    def row(self, position: int) -> list[Example]:
        epoch, window, offset = self._locate(position)
        block, row = self._window(epoch, window)[offset].tolist()
        keys, bounds = self._block(block)
        shard, examples = self._blocks[block].shard, keys[bounds[row] : bounds[row + 1]].tolist()
        return [self._view.example(shard, key, [*self._seed, epoch, block, key[0]]) for key in examples]

    def _locate(self, position: int) -> tuple[int, int, int]:
        epoch, offset = divmod(position, self._total) if self._total else (0, position)
        windows, starts = self._epoch(epoch)
        while starts[-1] <= offset:
            if len(starts) > len(windows):
                self._total = starts[-1]
                return self._locate(position)
            starts.append(starts[-1] + sum(map(self._count, windows[len(starts) - 1])))
        window = bisect.bisect_right(starts, offset) - 1
        return epoch, window, offset - starts[window]

    def _pack_block(self, block: int) -> tuple[Keys, Int[np.ndarray, "rows+1"]]:
        """The block's examples row by row, and where each row's begin."""
        keys, sizes = self._view.survey(self._blocks[block])
        if not self._packed or (2 * sizes[:, 0] > self._view.lengths.inputs).all():
            return keys.astype(np.uint32), np.arange(len(keys) + 1)
        rows = pack(sizes, self._view.lengths)
        return keys[np.concatenate(rows)].astype(np.uint32), np.cumsum([0, *map(len, rows)])

    def _deal_blocks(self, epoch: int) -> tuple[list[list[int]], list[int]]:
        """The blocks of each window, and the rows at which windows start, as far as they are counted."""
        order = self._permutation(len(self._blocks), epoch, 0)
        return [blocks.tolist() for blocks in np.array_split(order, -(-len(order) // WINDOW_BLOCKS))], [0]

    def _shuffle_window(self, epoch: int, window: int) -> Int[np.ndarray, "rows 2"]:
        """Each row's block, and its number there."""
        blocks = self._epoch(epoch)[0][window]
        counts = [self._count(block) for block in blocks]
        rows = np.stack(
            [np.repeat(blocks, counts), np.concatenate([np.arange(count) for count in counts])], axis=1
        )
        return rows[self._permutation(len(rows), epoch, 1 + window)]

    def _permutation(self, size: int, *place: int) -> Int[np.ndarray, "size"]:
        # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
        return np.argsort(np.random.PCG64([*self._seed, *place]).random_raw(size), kind="stable")
