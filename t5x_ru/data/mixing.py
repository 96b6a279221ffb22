"""Interleaves the rows of several streams at fixed rates. A row still depends only on its position."""

from collections.abc import Iterable, Sequence

import numpy as np

from t5x_ru.data.batch import Batch, Example, Features, Lengths, Prepare, by_name, make_batch
from t5x_ru.data.stream import Cursor, RowStream, Share

_PERIOD = 100_000  # rows after which the pattern repeats; a rate is exact to one of them


class Mixture:
    def __init__(self, streams: Sequence[RowStream], rates: Sequence[float], lengths: Lengths) -> None:
        self._streams, self.lengths = streams, lengths
        self._counts = np.maximum(np.round(_PERIOD * np.divide(rates, sum(rates))), 1).astype(int)
        self._ranks = np.concatenate([np.arange(count) for count in self._counts])
        self._owners = np.repeat(np.arange(len(rates)), self._counts)
        # Each stream's rows lie evenly over the period, so every batch has nearly the exact shares.
        self._order = np.argsort((self._ranks + 0.5) / self._counts[self._owners], kind="stable")
        self.rows_per_epoch = sum(stream.rows_per_epoch for stream in streams)

    def row(self, position: int) -> list[Example]:
        period, offset = divmod(position, len(self._order))
        owner, rank = self._owners[self._order[offset]], self._ranks[self._order[offset]]
        return self._streams[owner].row(int(period * self._counts[owner] + rank))

    def batch(
        self, positions: Iterable[int], features: Features | None = None, prepare: Prepare = by_name
    ) -> Batch:
        return make_batch([*map(self.row, positions)], features or self.lengths.features, prepare)

    @property
    def is_remote(self) -> bool:
        return any(stream.is_remote for stream in self._streams)

    @property
    def cursors(self) -> list[Cursor]:
        return [stream.cursor for stream in self._streams]

    def share(self, share: Share) -> None:
        """From now on, makes only the rows of one share of the blocks, and leaves the others empty."""
        for stream in self._streams:
            stream.share = share

    def seek(self, cursors: Sequence[Sequence[int]]) -> None:
        for stream, cursor in zip(self._streams, cursors, strict=False):
            stream.seek(Cursor(*cursor))
