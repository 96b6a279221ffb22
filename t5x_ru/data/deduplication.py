"""What is wrong with a data set's rows, and copies of its splits whose training rows are free of it."""

import collections
import dataclasses
import functools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from t5x_ru.data import cleaning, minhash
from t5x_ru.data.corpus_index import CorpusIndex
from t5x_ru.data.holdout import write_rows
from t5x_ru.data.near_duplicates import MOST_COMPARED, Pair, closest_first, find_near_duplicates
from t5x_ru.data.sources import RowFile
from t5x_ru.data.workers import Workers
from t5x_ru.errors import UserError
from t5x_ru.io.readers.rows import TableLayout
from t5x_ru.io.readers.splits import TRAIN
from t5x_ru.io.storage import read_json, staged_folder, write_json

_LINES_AT_ONCE = 1 << 25

Rows = Int[np.ndarray, "rows"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CleaningOptions:
    threshold: float = 0.5
    language: str | None = None  # by default the commonest
    drop_flagged: bool = False
    boilerplate: int | None = None  # a line that so many training documents have is dropped from them


class Deduplication:
    """This finds a corpus's boilerplate, unfit rows and near-duplicates. All workers must see `folder`."""

    def __init__(
        self,
        files: Sequence[RowFile],
        layout: TableLayout,
        options: CleaningOptions,
        folder: Path,
        workers: Workers,
    ) -> None:
        self._layout, self._options, self._folder, self._workers = layout, options, folder, workers
        self._splits = list(dict.fromkeys(file.split for file in files))
        # Held-out documents go first, so that a training one is compared with them however large its family.
        files = sorted(files, key=lambda file: file.split == TRAIN)
        read = functools.partial(
            CorpusIndex.build, files, layout, minhash.band_width(options.threshold), folder, workers
        )
        self.index = read()
        if not len(self.index):
            raise UserError("The data has no rows; check the file.")
        self._training, self.dropped = self.index.rows_of(TRAIN), np.zeros(len(self.index), bool)
        self.boilerplate = self._find_boilerplate(options.boilerplate) if options.boilerplate else set()
        if self.boilerplate:  # it would make unlike texts alike, and hide the likeness of others
            had_words, self.index = self.index.band(0) > 0, read(self.boilerplate)
            self.dropped = had_words & (self.index.band(0) == 0)
        self.language, self.flags = self._flag()
        if options.drop_flagged:
            self.dropped[np.concatenate(list(self.flags.values()))] = True
        self.dropped[: self._training.start if self._training else None] = False
        self.pairs = self._drop_near_duplicates()

    def figures(self, most: int | None = None) -> dict[str, Any]:
        """Returns what `data dedup --json` prints, with at most so many pairs and rows of each kind."""
        ranges = {name: self.index.rows_of(name) for name in self._splits}
        pairs = np.array([pair[:2] for pair in self.pairs], int).reshape(-1, 2)
        within = np.logical_or.reduce([_inside(pairs, own).all(1) for own in ranges.values()])
        shown = np.sort(np.concatenate([np.flatnonzero(within)[:most], np.flatnonzero(~within)[:most]]))
        both_ways, side = np.concatenate([pairs, pairs[:, ::-1]]), functools.cache(self.index.side)

        def count_duplicated(own: range, other: range) -> int:
            return len(
                np.unique(both_ways[_inside(both_ways[:, 0], own) & _inside(both_ways[:, 1], other), 0])
            )

        def described(number: int) -> dict[str, Any]:
            # The training row comes first, as it is the one that a cleaned copy loses.
            a, b = sorted(self.pairs[number][:2], reverse=not within[number])
            return {
                "a": side(a)._asdict(),
                "b": side(b)._asdict(),
                "similarity": self.pairs[number].similarity,
            }

        return {
            "threshold": self._options.threshold,
            "language": self.language,
            "splits": {
                name: {
                    "rows": len(own),
                    "with_twin_in": {other: count_duplicated(own, ranges[other]) for other in ranges},
                    "flagged": {flag: int(_inside(rows, own).sum()) for flag, rows in self.flags.items()},
                }
                for name, own in ranges.items()
            },
            "to_remove": int(self.dropped.sum()),
            "boilerplate_lines": len(self.boilerplate),
            "pair_counts": {"between": int((~within).sum()), "within": int(within.sum())},
            "pairs": [*map(described, shown)],
            "flagged": {
                flag: [side(row)._asdict() for row in rows[:most].tolist()]
                for flag, rows in self.flags.items()
            },
        }

    def write_cleaned(self, out: Path) -> dict[str, int]:
        """Writes the cleaned splits, and returns their row counts.

        Held-out splits stay whole, so that scores stay comparable.
        """
        index, folder, counts = self.index, self._folder, dict.fromkeys(self._splits, 0)
        cleaned = functools.partial(_cleaned_rows, index, self._layout, self.dropped, self.boilerplate)

        def write(number: int) -> None:
            count = write_rows(folder / f"{number}.jsonl", cleaned(number))
            write_json(folder / f"{number}.written", {"rows": count})

        self._workers.run("Writing files", write, range(len(index.files)))
        with staged_folder(out) as staging:
            for number, file in enumerate(index.files):
                counts[file.split] += read_json(folder / f"{number}.written")["rows"]
                with (
                    (folder / f"{number}.jsonl").open("rb") as part,
                    (staging / f"{file.split}.jsonl").open("ab") as whole,
                ):
                    shutil.copyfileobj(part, whole)
                (folder / f"{number}.jsonl").unlink()
        return counts

    def _flag(self) -> tuple[str | None, dict[str, Rows]]:
        """Returns the corpus's language, and the rows that have each flag."""
        languages = self.index.column("language")
        codes, counts = np.unique(languages[languages != b""], return_counts=True)
        language = self._options.language or (codes[counts.argmax()].decode() if len(codes) else None)
        is_foreign = (languages != b"") & (languages != (language or "").encode())
        return language, {
            "short_text": np.flatnonzero(self.index.column("short")),
            "other_language": np.flatnonzero(is_foreign),
        }

    def _drop_near_duplicates(self) -> list[Pair]:
        find = functools.partial(
            find_near_duplicates, self.index, self._options.threshold, self._folder, self._workers
        )
        pairs, labelled = find(), self.index.column("labelled")
        while True:
            neighbours = collections.defaultdict(list)
            for first, second, _ in pairs:
                neighbours[first].append(second)
                neighbours[second].append(first)
            # Within training the first of a group stays, unless it lacks the summary that a later one has.
            kept = {row for row in neighbours if row not in self._training}
            for row in sorted(neighbours.keys() - kept, key=lambda row: (not labelled[row], row)):
                if kept.isdisjoint(neighbours[row]) and not self.dropped[row]:
                    kept.add(row)
            # Not all the pairs of a large family are compared, so those who stay are compared again.
            crowded = any(len(found) >= MOST_COMPARED for found in neighbours.values())
            if not (crowded and (more := set(find(np.array(sorted(kept), int))) - set(pairs))):
                self.dropped[list(neighbours.keys() - kept)] = True
                return pairs
            pairs = closest_first([*pairs, *more])

    def _find_boilerplate(self, least: int) -> set[bytes]:
        """Returns the hashes of the lines that so many training texts have. Exact copies count once."""
        index, folder, counted = self.index, self._folder, np.zeros(len(self.index), bool)
        first, stop = self._training.start, self._training.stop
        counted[first + np.unique(index.band(0)[first:stop], return_index=True)[1]] = True
        parts = 1 + sum(len(hashes) for hashes, _ in index.lines()) // _LINES_AT_ONCE

        def count(part: int) -> None:
            own = [hashes[counted[rows] & (hashes % parts == part)] for hashes, rows in index.lines()]
            hashes, counts = np.unique(np.concatenate(own), return_counts=True)
            (folder / f"boilerplate-{part}").write_bytes(hashes[counts >= least].tobytes())

        self._workers.run("Counting lines", count, range(parts))
        found = b"".join((folder / f"boilerplate-{part}").read_bytes() for part in range(parts))
        return {found[start : start + 8] for start in range(0, len(found), 8)}


def _inside(rows: Int[np.ndarray, "*shape"], own: range) -> Bool[np.ndarray, "*shape"]:
    return (rows >= own.start) & (rows < own.stop)


def _cleaned_rows(
    index: CorpusIndex,
    layout: TableLayout,
    dropped: Bool[np.ndarray, "rows"],
    boilerplate: set[bytes],
    number: int,
) -> Iterator[dict[str, Any]]:
    """Streams what stays of a file. A text that loses a line is written as it was read, and not as stored."""
    file, field = index.files[number], layout.source_field
    for place, row in enumerate(file.rows(), index.rows_of(file=number).start):
        text = row.text(field) if boilerplate and file.split == TRAIN else ""
        if dropped[place]:
            continue
        if (rest := cleaning.without_lines(text, boilerplate)) == text:
            yield row.values
        elif rest.strip():
            yield row.values | {row.key(field): rest.strip()}
