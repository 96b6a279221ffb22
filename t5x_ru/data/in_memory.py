"""Takes rows that a Python caller holds in memory: a list, a DataFrame or a Hugging Face `Dataset`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from t5x_ru.data.encoding import Document
from t5x_ru.data.sources import RowsInMemory, Source
from t5x_ru.errors import UserError
from t5x_ru.io.readers.rows import Row, TableLayout, plain_value, require_fields
from t5x_ru.io.readers.split_names import split_named
from t5x_ru.io.readers.splits import TRAIN, VALIDATION, require_training_split


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def read_splits(data: Any, validation: Any, layout: TableLayout, needs_summaries: bool) -> RowsInMemory:
    """Reads the rows as a file's are read. If `data` is a path, its files are left for the cache to read.

    Args:
        data: Rows, a mapping from splits' names to rows, or a path.
        validation: Rows or a path that take the place of any validation split, or None.
        layout: The names of the fields.
        needs_summaries: Whether rows without the summary field are an error.
    """
    splits = {} if is_path(data) else _splits_of(data, layout)
    if not is_path(data):
        require_training_split(splits, "data")
    if validation is not None:
        found = _splits_of(validation, layout, "validation")
        if len(found) > 1 and VALIDATION not in found:
            raise UserError(f"validation has the splits {', '.join(found)}; give the rows of one.")
        splits[VALIDATION] = found.get(VALIDATION) or next(iter(found.values()))

    def document(row: Row) -> Document:
        summary, *others = row.references(layout.target_field) or [""]
        return Document(row.text(layout.source_field), summary, other_summaries=others)

    documents, required = {}, [layout.source_field, layout.target_field][: 1 + needs_summaries]
    for split in filter(splits.__contains__, (TRAIN, VALIDATION)):
        documents[split] = [document(row) for row in require_fields(splits[split], required)]
        if not documents[split]:
            raise UserError(f"The {split} data has no rows; give some.")
    return documents


def _splits_of(data: Any, layout: TableLayout, name: str = "data") -> dict[str, Iterable[Row]]:
    if is_path(data):
        by_split = itertools.groupby(
            Source(os.fspath(data), layout=layout).row_files(), lambda file: file.split
        )
        return {split: itertools.chain(*(file.rows() for file in files)) for split, files in by_split}
    if not isinstance(data, Mapping):
        return {TRAIN: _rows_of(data, layout, name)}
    splits = {split_named(str(key)): _rows_of(rows, layout, f"{name}[{key!r}]") for key, rows in data.items()}
    if None in splits or len(splits) < len(data):
        raise UserError(
            f"{name} has the keys {', '.join(map(repr, data))}; give a list of rows, or a dictionary of "
            "the splits 'train' and 'validation'."
        )
    return {str(split): rows for split, rows in splits.items()}


def _rows_of(data: Any, layout: TableLayout, name: str) -> Iterator[Row]:
    if hasattr(data, "itertuples"):  # a DataFrame, which would iterate over its columns' names
        columns = list(data.columns)
        if twice := [one for one in (layout.source_field, layout.target_field) if columns.count(one) > 1]:
            raise UserError(f"{name} has more than one column {twice[0]!r}; keep one.")
        data = (dict(zip(columns, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    if is_path(data) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UserError(f"{name} must be rows, such as a list of dictionaries, not {data!r:.40}.")
    for index, values in enumerate(data):
        values = {layout.source_field: values} if isinstance(values, str) else values
        if not isinstance(values, Mapping):
            raise UserError(f"{name}, row {index}: a row must be a dictionary or a text, not {values!r:.40}.")
        yield Row({str(key): plain_value(value) for key, value in values.items()}, f"{name}, row {index}")
