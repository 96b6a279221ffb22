"""Streams the rows of CSV and TSV files as spreadsheets save them. The header tells the separator."""

import collections
import contextlib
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
_LONGEST_NAME = 40


class Header(NamedTuple):
    line: int  # its last
    separator: str
    cells: list[str]
    complete: bool  # it names both our fields


class _Record(NamedTuple):
    line: int  # its last
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_brief(self) -> bool:
        return max(map(len, self.filled)) <= _LONGEST_NAME


def find_header(file: TextFile, layout: Layout) -> Header | None:
    """The first row that names the source field, and is no row of data: above it stand only titles."""
    source, target = plain_name(layout.source_field), plain_name(layout.target_field)
    found, head = [], _head(file)
    for separator in _SEPARATORS:
        records, own = _loose_records(head, separator), None
        for index, (line, cells) in enumerate(records):
            names = [plain_name(cell) for cell in cells]
            if source not in names:
                continue
            above, width = records[:index], len(records[index].filled)
            below = [
                cell
                for one in records[index + 1 : index + 4]
                for cell in one.cells[names.index(source) :][:1]
            ]
            titled = all(len(one.filled) < max(width, 2) for one in above) or (
                all(one.is_brief for one in above) and max(map(len, below), default=0) > _LONGEST_NAME
            )
            # A row of one name is a title if a header follows, which its empty cells leave room for.
            if target in names or (titled and (own is None or len(own.cells) >= width > 1)):
                own = Header(line, separator if len(cells) > 1 else _NO_SEPARATOR, cells, target in names)
                if width > 1:
                    break
        found += [own] if own else []
    return min(
        found, key=lambda one: (not one.complete, len(one.cells) < 2, one.line, -len(one.cells)), default=None
    )


def looks_delimited(file: TextFile, layout: Layout) -> bool:
    """For a file whose name does not say so. Prose may have a line that looks like a header."""
    head, header = _head(file), find_header(file, layout)
    separator = header.separator if header else "\t"
    if header and header.complete and separator == "\t":
        return True
    records = _loose_records(head, separator)
    widths = [len(cells) for line, cells in records if not header or line >= header.line]
    widths = widths[:-1] if len(head) == _HEADER_LINES else widths  # the last may be cut off
    if len(widths) < 2 or len(set(widths)) > 1 or widths[0] < 2:
        return False
    is_from_excel = separator == "\t" and file.encoding.lower().startswith("utf-16")
    return is_from_excel or bool(
        header and (header.complete or (separator == "\t" and header.line == records[0].line))
    )


def delimited_rows(file: TextFile, layout: Layout) -> Iterator[Row]:
    if (header := find_header(file, layout)) is None:
        if file.beginning():
            raise _no_header(file, layout)
        return
    names = _names(header, file.place(header.line), layout)
    titles, longest = [*map(plain_name, header.cells)], max(map(len, header.cells)) + _LONGEST_NAME
    needed = max(index for index, cell in enumerate(header.cells) if cell.strip()) + 1
    for line, cells in _records(file, header, _is_quoted(file, header)):
        place, filled = file.place(line), [index for index, cell in enumerate(cells) if cell.strip()]
        if max(map(len, cells), default=0) <= longest and sorted(own := [*map(plain_name, cells)]) == sorted(
            titles
        ):
            if own == titles:  # the header of a file joined on
                continue
            raise UserError(
                f"{place}: a second header, with the columns in another order; keep the tables apart."
            )
        if filled and (len(cells) < needed or filled[-1] >= len(names)):
            raise UserError(
                f"{place}: {len(cells)} cell{'s' * (len(cells) > 1)} under a header of {len(names)}. "
                f"Quote any cell that holds {header.separator!r} or a line break, or remove the row."
            )
        named = zip(names, header.cells, itertools.chain(cells, itertools.repeat("")), strict=False)
        yield Row({name: cell for name, title, cell in named if title.strip() or cell.strip()}, place)


def _head(file: TextFile) -> list[str]:
    """Of the first lines, each as far as a header could reach."""
    lines: dict[int, str] = {}
    for number, piece in itertools.islice(file.pieces(_HEADER_CHARACTERS), _HEADER_LINES):
        lines.setdefault(number, piece)
    return list(lines.values())


def _loose_records(lines: list[str], separator: str) -> list[_Record]:
    """Those that are not blank."""
    csv.field_size_limit(max(files.MAX_DOCUMENT_CHARACTERS, _HEADER_LINES * _HEADER_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [record for cells in reader if (record := _Record(reader.line_num, cells)).filled]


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

    def starts(quoted: bool) -> list[int] | None:
        """The first line of each row, if all are as wide as the header."""
        found = []
        with contextlib.suppress(_QuoteError):
            for line, cells in _records(file, header, quoted):
                if "".join(cells).strip():
                    if len(cells) != len(header.cells):
                        return None
                    found.append(line)
            return found
        return None

    quoted, bare = starts(quoted=True), starts(quoted=False)
    inside = set(bare) - set(quoted) if quoted and bare else None
    if quoted and inside and not any('""' in line for _, line in file.lines(spelling=2)):
        line = max(start for start in quoted if start < min(inside))
        raise UserError(
            f"{file.place(line)}: a quote here may open a cell of several lines, or be part of the text; "
            "save the table as CSV or JSON Lines."
        )
    return quoted is not None or bare is None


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
    """Lists the row that most looks like a header: many short cells, with long ones below."""
    head, guesses = _head(file), []
    for separator in _SEPARATORS:
        records = _loose_records(head, separator)[:10]
        for one, following in itertools.zip_longest(records, records[1:]):
            unlikely = not one.is_brief or any(other in cell for cell in one.cells for other in "\t;")
            above_text = following is not None and not following.is_brief
            guesses.append(
                ((unlikely, -len(one.filled) * (not unlikely), not above_text, one.line), one.filled)
            )
    (*_, line), names = min(guesses, key=lambda guess: guess[0], default=((1,), []))
    return UserError(
        f"{file.place(line)}: no field {layout.source_field!r}; the header has {listed(names)}. "
        f"Add a header if there is none, or {FIELD_REMEDY}."
    )


class _QuoteError(UserError):
    pass
