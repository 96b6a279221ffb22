"""Sets validation and test rows aside from a user's training data."""

import hashlib
import heapq
from collections.abc import Iterable
from pathlib import Path

from t5x_ru.errors import UserError
from t5x_ru.storage import is_vacant, staged_folder
from t5x_ru.text.reading import json_line, read_rows
from t5x_ru.text.rows import Layout, Row
from t5x_ru.text.splits import TEST, TRAIN, VALIDATION, find_splits, require_training_split

_MAX_SHARE = 0.1


def write_splits(data: str, layout: Layout, out: Path, held_out: int) -> dict[str, int]:
    """Copies `data` into `out` as three splits, drawing those it lacks from its training rows.

    A drawn split has `held_out` documents, or a tenth of them if that is fewer. Documents are drawn
    by a hash of their text, so exact copies stay together. Returns the row count of each split.
    """
    if not is_vacant(out):
        raise UserError(f"{out} already exists; choose a new folder for the splits.")
    files = find_splits(data)
    require_training_split(files, data)
    missing = [split for split in (VALIDATION, TEST) if split not in files]

    def key(row: Row) -> bytes:
        row.text(layout.target_field)
        return hashlib.blake2b(row.text(layout.source_field).encode(), digest_size=8).digest()

    keys = {key(row) for row in read_rows(files[TRAIN], layout)}
    if len(keys) <= len(missing):
        raise UserError(f"{data} has {len(keys)} different documents, too few to split; add more.")
    count = max(1, min(held_out, int(len(keys) * _MAX_SHARE)))
    drawn = {k: missing[i // count] for i, k in enumerate(heapq.nsmallest(count * len(missing), keys))}

    def rows_of(split: str) -> Iterable[Row]:
        if split != TRAIN and split in files:
            return read_rows(files[split], layout)
        return (row for row in read_rows(files[TRAIN], layout) if drawn.get(key(row), TRAIN) == split)

    with staged_folder(out) as folder:
        return {
            split: write_rows(folder / f"{split}.jsonl", (row.values for row in rows_of(split)))
            for split in (TRAIN, VALIDATION, TEST)
        }


def write_rows(path: Path, rows: Iterable[dict]) -> int:
    count = 0
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json_line(row) + "\n")
            count += 1
    return count
