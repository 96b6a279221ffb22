"""Sets validation and test rows aside from a user's training data."""

import datetime
import hashlib
from collections.abc import Iterable
from pathlib import Path

from t5x_ru.errors import UserError
from t5x_ru.io.readers.dates import DateColumn
from t5x_ru.io.readers.reading import json_line, read_rows
from t5x_ru.io.readers.rows import Row, TableLayout, plain_name
from t5x_ru.io.readers.splits import TEST, TRAIN, VALIDATION, find_splits, require_training_split
from t5x_ru.io.storage import is_vacant, staged_folder

_MAX_SHARE = 0.1


def write_splits(
    data: str,
    layout: TableLayout,
    out: Path,
    held_out: int,
    by_date: str | None = None,
    by_group: str | None = None,
) -> dict[str, int]:
    """Copies `data` into `out` as three splits, drawing those it lacks from its training rows.

    Documents are drawn by a hash of their text. Those that differ only in white space stay together.

    Args:
        data: A file, a glob or a folder.
        layout: Its fields.
        out: A new folder.
        held_out: The documents of a drawn split, or a tenth of them all if that is fewer.
        by_date: A field of dates. The latest documents become the test split, and the next the validation.
        by_group: A field whose every value, such as a site or an author, stays in one split.

    Returns:
        The row count of each split.
    """
    if not is_vacant(out):
        raise UserError(f"{out} already exists; choose a new folder for the splits.")
    files = find_splits(data, layout=layout)
    require_training_split(files, data)
    missing = [split for split in (VALIDATION, TEST) if split not in files]

    def key(row: Row) -> bytes:
        row.text(layout.target_field)
        return _hash(row.text(layout.source_field))

    fields = [layout.source_field, layout.target_field, *filter(None, [by_date, by_group])]
    rows = read_rows(files[TRAIN], layout, required=fields)
    if by_date:
        units, missing = _latest_first(((key(row), row) for row in rows), by_date), missing[::-1]
    elif by_group:
        units = _by_group(((key(row), row) for row in rows), by_group)
    else:
        units = [[one] for one in sorted(set(map(key, rows)))]
    if len(units) <= len(missing):
        kind = "dates" if by_date else "groups" if by_group else "documents"
        raise UserError(f"{data} has {len(units)} different {kind}, too few to split; add more.")
    count = max(1, min(held_out, int(sum(map(len, units)) * _MAX_SHARE)))
    if by_group:  # a large group is held out only if the small ones are too few
        units.sort(key=lambda unit: max(len(unit), count))
    drawn: dict[bytes, str] = {}
    taken = 0
    for index, split in enumerate(missing):
        wanted, last = len(drawn) + count, len(units) - len(missing) + index  # each later split needs one
        while len(drawn) < wanted and taken < last:
            drawn |= dict.fromkeys(units[taken], split)
            taken += 1

    def rows_of(split: str) -> Iterable[Row]:
        if split != TRAIN and split in files:
            return read_rows(files[split], layout)
        return (row for row in read_rows(files[TRAIN], layout) if drawn.get(key(row), TRAIN) == split)

    with staged_folder(out) as folder:
        return {
            split: write_rows(folder / f"{split}.jsonl", (row.values for row in rows_of(split)))
            for split in (TRAIN, VALIDATION, TEST)
        }


def _hash(text: str) -> bytes:
    return hashlib.blake2b(" ".join(text.split()).encode(), digest_size=8).digest()


def _latest_first(rows: Iterable[tuple[bytes, Row]], field: str) -> list[list[bytes]]:
    """Lists the documents of each date. One that is there several times has its earliest."""
    keys, dates = [], DateColumn(field)
    for key, row in rows:
        keys.append(key)
        dates.add(row)
    by_date = sorted(zip(dates.read(), keys, strict=True), reverse=True)
    earliest = {key: date for date, key in by_date}
    units: dict[datetime.datetime, list[bytes]] = {}
    for key, date in earliest.items():
        units.setdefault(date, []).append(key)
    return [units[date] for date in sorted(units, reverse=True)]


def _by_group(rows: Iterable[tuple[bytes, Row]], field: str) -> list[list[bytes]]:
    """Lists the documents of each group. Groups that share a document are joined."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet()
    firsts: dict[str, bytes] = {}
    for key, row in rows:
        joined.add(key)
        if (value := row.value(field)) is not None and (group := plain_name(str(value))):
            joined.merge(key, firsts.setdefault(group, key))
    return sorted(map(sorted, joined.subsets()), key=lambda unit: _hash(unit[0].hex()))


def write_rows(path: Path, rows: Iterable[dict]) -> int:
    count = 0
    with path.open("wb") as file:
        for row in rows:
            file.write(json_line(row).encode(errors="backslashreplace") + b"\n")
            count += 1
    return count
