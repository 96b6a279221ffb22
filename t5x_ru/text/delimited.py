"""Streams the rows of CSV and TSV files as spreadsheets save them. The header tells the separator."""

import collections
import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from t5x_ru.errors import UserError
from t5x_ru.text import files
from t5x_ru.text.files import TextFile
from t5x_ru.text.rows import FIELD_REMEDY, Layout, Row, listed, plain_name

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"  # of a single column, in which a spreadsheet quotes only its own separator
_HEADER_LINES = 50
_HEADER_CHARACTERS = 1 << 16


class Header(NamedTuple):
    line: int  # its last
    separator: str
    cells: list[str]
    certain: bool  # it has both our fields, or is split by tabs, so prose would not look like it


def find_header(file: TextFile, layout: Layout) -> Header | None:
    """The first row that names the source field. Above it may stand titles, which are narrower."""
    source, target = plain_name(layout.source_field), plain_name(layout.target_field)
    found, head = [], _head(file)
    for separator in _SEPARATORS:
        widest = 0
        for line, cells in _loose_records(head, separator):
            names = [plain_name(cell) for cell in cells if cell.strip()]
            if source in names and (target in names or widest < max(len(names), 2)):
                certain = len(names) > 1 and (target in names or separator == "\t")
                found.append(Header(line, separator if len(cells) > 1 else _NO_SEPARATOR, cells, certain))
                if len(names) > 1:
                    break
            widest = max(widest, len(names))
    # A title that is just the field's name yields to a fuller header below it.
    return min(found, key=lambda one: (not one.certain, one.line, -len(one.cells)), default=None)


def delimited_rows(file: TextFile, layout: Layout) -> Iterator[Row]:
    if (header := find_header(file, layout)) is None:
        if file.beginning():
            raise _no_header(file, layout)
        return
    names = _names(header, file.place(header.line), layout)
    needed = max(index for index, cell in enumerate(header.cells) if cell.strip()) + 1
    for line, cells in _records(file, header, _is_quoted(file, header)):
        place, filled = file.place(line), [index for index, cell in enumerate(cells) if cell.strip()]
        if cells == header.cells:  # of a file joined on
            continue
        if filled and (len(cells) < needed or filled[-1] >= len(names)):
            raise UserError(
                f"{place}: {len(cells)} cell{'s' * (len(cells) > 1)} under a header of {len(names)}. "
                f'A cell that holds {header.separator!r} or a line break must be in "quotes"; mend the row.'
            )
        named = zip(names, header.cells, itertools.chain(cells, itertools.repeat("")), strict=False)
        yield Row({name: cell for name, title, cell in named if title.strip() or cell.strip()}, place)


def _head(file: TextFile) -> list[str]:
    """Of the first lines, each as far as a header could reach."""
    lines: dict[int, str] = {}
    for number, piece in itertools.islice(file.pieces(_HEADER_CHARACTERS), _HEADER_LINES):
        lines.setdefault(number, piece)
    return list(lines.values())


def _loose_records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(files.MAX_DOCUMENT_CHARACTERS, _HEADER_LINES * _HEADER_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def _records(file: TextFile, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Those below the header, each with its first line."""
    csv.field_size_limit(files.MAX_DOCUMENT_CHARACTERS)
    reader = csv.reader(
        (line for _, line in itertools.islice(file.lines(spelling=2), header.line, None)),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=_is_spaced(file, header),
        strict=True,
    )
    first = header.line + 1
    try:
        for cells in reader:
            yield first, cells
            first = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise files.too_long(file.place(first)) from None
        cause = "is never closed" if "end of data" in str(error) else "is followed by more text"
        raise _QuoteError(
            f"{file.place(first)}: a quoted cell {cause}. Quote the whole cell, and double quotes in it."
        ) from None


def _is_spaced(file: TextFile, header: Header) -> bool:
    """Whether a space follows each separator, as in a typed file. It is then no part of the cell."""
    return f"{header.separator} " in _head(file)[header.line - 1]


def _is_quoted(file: TextFile, header: Header) -> bool:
    """Spreadsheets quote cells between tabs, and Unix tools do not. Only a whole pass shows which it was."""
    if header.separator != "\t":
        return True

    def fits(quoted: bool) -> bool:
        try:
            records = _records(file, header, quoted)
            return all(len(cells) == len(header.cells) for _, cells in records if "".join(cells).strip())
        except _QuoteError:
            return False

    return fits(quoted=True) or not fits(quoted=False)


def _names(header: Header, place: str, layout: Layout) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    ours, seen = (
        {plain_name(layout.source_field), plain_name(layout.target_field)},
        collections.Counter[str](),
    )
    for index, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1 and plain_name(name) in ours:
            raise UserError(f"{place}: more than one column is called {name!r}; rename the others.")
        names[index] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return names


def _no_header(file: TextFile, layout: Layout) -> UserError:
    """Lists the row that most looks like a header: short cells, and many."""
    head = _head(file)
    rows = [
        (line, names)
        for separator in _SEPARATORS
        for line, cells in _loose_records(head[:10], separator)
        if (names := [cell.strip() for cell in cells if cell.strip()])
    ] or [(1, [])]
    line, names = min(
        rows, key=lambda row: (len(row[1]) < 2 or max(map(len, row[1])) > 40, row[0], -len(row[1]))
    )
    return UserError(
        f"{file.place(line)}: no field {layout.source_field!r}; the header has {listed(names)}. "
        f"Add a header if there is none, or {FIELD_REMEDY}."
    )


class _QuoteError(UserError):
    pass
