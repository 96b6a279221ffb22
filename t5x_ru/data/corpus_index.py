"""What `data dedup` keeps on disk about each row of a corpus, so that its memory need not hold the text.

A segment is some rows of one file, in five files of its own: a table of `ENTRY`, and each row's band keys,
shingles, line hashes, and place with an excerpt.
"""

import array
import bisect
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt32, UInt64

from t5x_ru.data import cleaning, minhash
from t5x_ru.data.sources import RowFile
from t5x_ru.data.workers import Workers
from t5x_ru.io.buckets import read_range
from t5x_ru.io.readers.rows import Row, TableLayout
from t5x_ru.io.storage import read_json, write_json

_SEGMENT_ROWS = 1 << 15
_EXCERPT = 160
_RAGGED = ("shingles", "lines", "side")
# Where the row ends in each ragged file, in bytes, and what is known of it.
ENTRY = np.dtype(
    [*((name, "<i8") for name in _RAGGED), ("labelled", "?"), ("short", "?"), ("language", "S4")]
)


class Side(NamedTuple):
    split: str
    row: int  # from 0; blank rows are not counted
    place: str
    excerpt: str


class Segment(NamedTuple):
    stem: str  # of its files' names
    file: int
    first: int  # of the corpus's rows
    rows: int


@dataclasses.dataclass(frozen=True)
class CorpusIndex:
    """Rows are numbered through the whole corpus, in the order of its files."""

    files: Sequence[RowFile]
    segments: list[Segment]

    @classmethod
    def build(
        cls,
        files: Sequence[RowFile],
        layout: TableLayout,
        width: int,
        folder: Path,
        workers: Workers,
        ignored: Set[bytes] = frozenset(),
    ) -> "CorpusIndex":
        """Reads the files, less the lines whose hashes are `ignored`."""

        def index_file(number: int) -> None:
            rows, counts = files[number].rows(), list[int]()
            while count := _write_segment(
                itertools.islice(rows, _SEGMENT_ROWS),
                layout,
                width,
                ignored,
                folder,
                f"{number}-{len(counts)}",
            ):
                counts.append(count)
            write_json(folder / f"{number}.json", {"rows": counts})

        workers.run("Reading files", index_file, range(len(files)))
        segments, first = [], 0
        for number in range(len(files)):
            for part, count in enumerate(read_json(folder / f"{number}.json")["rows"]):
                segments.append(Segment(str(folder / f"{number}-{part}"), number, first, count))
                first += count
        return cls(files, segments)

    def __len__(self) -> int:
        return self.segments[-1].first + self.segments[-1].rows if self.segments else 0

    def rows_of(self, split: str | None = None, file: int | None = None) -> range:
        """Returns the rows of a split or of a file, which lie together."""
        own = [one for one in self.segments if one.file == file or self.files[one.file].split == split]
        return range(own[0].first, own[-1].first + own[-1].rows) if own else range(0)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([_entries(segment)[name].copy() for segment in self.segments])

    def band(self, number: int) -> UInt64[np.ndarray, "rows"]:
        """Returns each row's key in a band, which is 0 if it has no words."""
        parts = (
            read_range(f"{one.stem}.keys", 8 * one.rows * number, 8 * one.rows * (number + 1))
            for one in self.segments
        )
        return np.frombuffer(b"".join(parts), "<u8")

    def lines(self) -> Iterator[tuple[Int[np.ndarray, "lines"], Int[np.ndarray, "lines"]]]:
        """Streams the hashes of the distinct lines of each row, with the row of each."""
        for segment in self.segments:
            ends = _entries(segment)["lines"]
            hashes = np.frombuffer(read_range(f"{segment.stem}.lines", 0, int(ends[-1])), "<i8")
            yield hashes, np.repeat(segment.first + np.arange(segment.rows), np.diff(ends, prepend=0) // 8)

    def shingles(self, row: int) -> UInt32[np.ndarray, "shingles"]:
        return np.frombuffer(self._read("shingles", row), "<u4")

    def side(self, row: int) -> Side:
        split = self.files[self._segment_of(row).file].split
        return Side(split, row - self.rows_of(split).start, *json.loads(self._read("side", row)))

    def _segment_of(self, row: int) -> Segment:
        return self.segments[bisect.bisect_right(self.segments, row, key=lambda one: one.first) - 1]

    def _read(self, name: str, row: int) -> bytes:
        segment = self._segment_of(row)
        own = row - segment.first
        ends = _entries(segment, max(own - 1, 0), own + 1)[name].tolist()
        return read_range(f"{segment.stem}.{name}", ends[0] if own else 0, ends[-1])


def _entries(segment: Segment, start: int = 0, stop: int | None = None) -> np.ndarray:
    content = read_range(
        f"{segment.stem}.entries", start * ENTRY.itemsize, (stop or segment.rows) * ENTRY.itemsize
    )
    return np.frombuffer(content, ENTRY)


def _write_segment(
    rows: Iterable[Row], layout: TableLayout, width: int, ignored: Set[bytes], folder: Path, stem: str
) -> int:
    """Returns how many rows it took."""
    keys, ends, entries = array.array("Q"), [0] * len(_RAGGED), list[Any]()
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / f"{stem}.{name}").open("wb")) for name in _RAGGED]
        for row in rows:
            text, summaries = row.text(layout.source_field), row.references(layout.target_field)
            text = cleaning.without_lines(text, ignored) if ignored else text
            hashed, side = minhash.shingles(text), [row.place, " ".join(text[:_EXCERPT].split())]
            keys.frombytes(((minhash.band_keys(hashed, width) | 1) * np.uint64(len(hashed) > 0)).tobytes())
            lines = b"".join({cleaning.hash_line(line) for line in text.split("\n")} - {b""})
            for number, content in enumerate((hashed.tobytes(), lines, json.dumps(side).encode())):
                files[number].write(content)
                ends[number] += len(content)
            entries.append(
                (*ends, bool(summaries), cleaning.is_short(text, summaries), cleaning.language_of(text))
            )
    (folder / f"{stem}.entries").write_bytes(np.array(entries, ENTRY).tobytes())
    by_band = np.frombuffer(keys, np.uint64).reshape(-1, minhash.count_bands(width)).T
    (folder / f"{stem}.keys").write_bytes(by_band.astype("<u8").tobytes())
    return len(entries)
