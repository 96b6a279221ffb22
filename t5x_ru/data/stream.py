"""The endless, shuffled sequence of a split's rows. A row depends only on its position and the seed.

Neighbouring documents form blocks, and a block is packed on its own, so its row count never changes.
Each epoch deals the blocks into windows and shuffles the rows of each. A position is found from the
stored lengths of the windows up to it, and only one window's part of the cache is in use at a time.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example
from t5x_ru.data.cache import CachedSplit
from t5x_ru.data.feature_converters import FeatureConverter, Keys
from t5x_ru.data.packing import pack
from t5x_ru.io.buckets import in_bucket

WINDOW_BLOCKS = 256  # changing it would change the batches of runs that resume


class Cursor(NamedTuple):
    """This is a window, and the position of its first row.

    A checkpoint keeps one, so resuming counts nothing.
    """

    epoch: int = 0
    window: int = 0
    start: int = 0


class Share(NamedTuple):
    """This is one of `parts` shares of the blocks."""

    number: int = 0
    parts: int = 1


class RowStream:
    def __init__(
        self,
        split: CachedSplit,
        converter: FeatureConverter,
        packed: bool,
        seed: list[int],
        cursor: Cursor | None = None,
    ) -> None:
        self._split, self._blocks, self._converter, self._packed, self._seed = (
            split,
            split.blocks,
            converter,
            packed,
            seed,
        )
        self.share = Share()  # whose rows it makes. The others come empty, and their tokens are never read
        self._block = functools.lru_cache(2 * WINDOW_BLOCKS)(self._pack_block)
        self._epoch = functools.lru_cache(2)(self._deal_blocks)
        self._counts = functools.lru_cache(4)(self._count_rows)
        self._window = functools.lru_cache(2)(self._shuffle_window)
        self._visited = [cursor or Cursor()]  # the last few, since a batch may straddle windows
        first = self._counts(0, 0) if self._blocks else []
        # Exact for a split of one window, and otherwise judged by the first.
        self.rows_per_epoch = sum(first) * len(self._blocks) // max(len(first), 1)

    def __reduce__(self) -> tuple:
        """Another process gets the stream's place, and fills its own caches."""
        return RowStream, (self._split, self._converter, self._packed, self._seed, self.cursor)

    @property
    def is_remote(self) -> bool:
        return in_bucket(self._split.folder)

    @property
    def cursor(self) -> Cursor:
        return self._visited[-1]

    def seek(self, cursor: Cursor) -> None:
        """Starts the search for positions at a cursor. It only saves time, and changes no row."""
        self._visited = [cursor]

    def row(self, position: int) -> list[Example]:
        epoch, window, start = self._locate(position)
        block, row = self._window(epoch, window)[position - start].tolist()
        if not self._owns(block):
            return []
        keys, bounds = self._block(block)
        shard, examples = self._blocks[block].shard, keys[bounds[row] : bounds[row + 1]].tolist()
        return [self._converter.example(shard, key, [*self._seed, epoch, block, key[0]]) for key in examples]

    def _owns(self, block: int) -> bool:
        return block % self.share.parts == self.share.number

    def _expect(self, blocks: list[int]) -> None:
        self._split.expect(filter(self._owns, blocks))
        self._split.expect(itertools.filterfalse(self._owns, blocks), only_tables=True)

    def _locate(self, position: int) -> Cursor:
        if len(self._blocks) <= WINDOW_BLOCKS:
            return Cursor(position // self.rows_per_epoch, 0, position - position % self.rows_per_epoch)
        cursor = next((one for one in reversed(self._visited) if one.start <= position), Cursor())
        while position >= (end := cursor.start + sum(self._counts(*cursor[:2]))):
            cursor = Cursor(*self._after(*cursor[:2]), end)
            if cursor > self.cursor:
                self._visited = [*self._visited[-3:], cursor]
        return cursor

    def _after(self, epoch: int, window: int) -> tuple[int, int]:
        return (epoch, window + 1) if window + 1 < len(self._epoch(epoch)) else (epoch + 1, 0)

    def _count_rows(self, epoch: int, window: int) -> list[int]:
        first, *others = blocks = self._epoch(epoch)[window]
        self._block(first)  # shows the split which arrays the others will be asked for
        self._expect(others)
        return [len(self._block(block)[1]) - 1 for block in blocks]

    def _pack_block(self, block: int) -> tuple[Keys, Int[np.ndarray, "rows+1"]]:
        """Returns the block's examples row by row, and where each row's begin."""
        keys, sizes = self._converter.survey(self._blocks[block])
        if not self._packed or (2 * sizes[:, 0] > self._converter.lengths.inputs).all():
            return keys.astype(np.uint32), np.arange(len(keys) + 1)
        rows = pack(sizes, self._converter.lengths)
        return keys[np.concatenate(rows)].astype(np.uint32), np.cumsum([0, *map(len, rows)])

    def _deal_blocks(self, epoch: int) -> list[list[int]]:
        """Returns the blocks of each window."""
        order = self._permutation(len(self._blocks), epoch, 0)
        return [blocks.tolist() for blocks in np.array_split(order, -(-len(order) // WINDOW_BLOCKS))]

    def _shuffle_window(self, epoch: int, window: int) -> Int[np.ndarray, "rows 2"]:
        """Returns each row's block, and its number there."""
        blocks, counts = self._epoch(epoch)[window], self._counts(epoch, window)
        later, following = self._after(epoch, window)
        self._expect([*blocks, *self._epoch(later)[following]])
        rows = np.stack(
            [np.repeat(blocks, counts), np.concatenate([np.arange(count) for count in counts])], axis=1
        )
        return rows[self._permutation(len(rows), epoch, 1 + window)]

    def _permutation(self, size: int, *place: int) -> Int[np.ndarray, "size"]:
        # NumPy keeps a bit generator's raw stream the same across releases, but not its shuffles.
        return np.argsort(np.random.PCG64([*self._seed, *place]).random_raw(size), kind="stable")
