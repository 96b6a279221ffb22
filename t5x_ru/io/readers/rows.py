"""A row of a user's table, whatever its format, and the fields that we look for in it."""

import dataclasses
import datetime
import itertools
import math
import numbers
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from t5x_ru.errors import UserError
from t5x_ru.io.readers.files import check_size, clean_text
from t5x_ru.io.readers.markup import html_text, looks_like_html, without_entities

PREDICTION_FIELD = "prediction"  # which `summarize` adds to each row
FIELD_REMEDY = "name the fields with --source-field and --target-field"
# What databases, pandas, R and Excel write in place of a value.
_MISSING_VALUES = frozenset(
    r"NULL null \N NaN nan NA N/A <NA> #N/A #DIV/0! #NAME? #NULL! #NUM! #REF! #VALUE! #SPILL! #CALC! #ERROR! "
    "#Н/Д #ДЕЛ/0! #ИМЯ? #ПУСТО! #ЧИСЛО! #ССЫЛКА! #ЗНАЧ! #ПЕРЕНОС! #ВЫЧИСЛ!".split()
)
_ROWS_SEARCHED = 1000  # for a field, before its name counts as wrong


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """A layout says where a user's table keeps documents and summaries.

    Without an `encoding`, that is detected.
    """

    source_field: str = "text"
    target_field: str = "summary"
    encoding: str | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """A row has its stored values, and its place for messages. A field that it lacks is a missing value.

    In a `verbatim` row, and in any prediction, HTML and words like NULL are text like any other.
    """

    values: dict[str, Any]
    place: str
    verbatim: bool = False

    @property
    def is_blank(self) -> bool:
        return all(_is_null(value) or not str(value).strip() for value in self.values.values())

    def as_written(self) -> "Row":
        return Row(self.values, self.place, verbatim=True)

    def has(self, field: str) -> bool:
        return bool(self._keys(field))

    def key(self, field: str) -> str:
        """Returns the row's own spelling of a field that it has."""
        return self._keys(field)[0]

    def value(self, field: str) -> Any:
        """Returns the field as it is stored, or None if it is null or absent."""
        keys = self._keys(field)
        if len(keys) > 1:
            raise _field_error(self, f"more than one field like {field!r}")
        return None if not keys or _is_null(value := self.values[keys[0]]) else value

    def text(self, field: str) -> str:
        """Returns the field as clean text, with a line break between its parts. A missing one is empty."""
        text = "\n".join(self.parts(field))
        check_size(len(text), self.place)
        return text

    def parts(self, field: str) -> list[str]:
        """Returns the clean text of each item of a list, or of a lone value, without the missing ones."""
        if isinstance(value := self.value(field), list | tuple):
            parts = [
                "\n".join(filter(None, (self._clean(one, field) for one in _items(part)))) for part in value
            ]
        else:
            parts = [self._clean(value, field)]
        return list(filter(None, parts))

    def references(self, field: str) -> list[str]:
        """Returns the summaries in the field, without blank ones."""
        return self.parts(field)

    def _clean(self, value: Any, field: str) -> str:
        place = f"{self.place}, {field!r}"
        if not isinstance(value, str):
            if _is_null(value):
                return ""
            if isinstance(value, bool) or not isinstance(value, numbers.Number | datetime.date):
                raise UserError(
                    f"{place} must be text or a list of texts, not {value!r:.40}; {FIELD_REMEDY}."
                )
            value = cell_text(value)
        text = clean_text(value, place)
        if self.verbatim or field == PREDICTION_FIELD:
            return text
        if looks_like_html(text):
            text = clean_text(html_text(text, place), place)
        elif (plain := without_entities(text)) != text:
            text = clean_text(plain, place)
        return "" if text.strip() in _MISSING_VALUES else text

    def _keys(self, field: str) -> list[str]:
        if field in self.values:
            return [field]
        return [key for key in self.values if plain_name(key) == plain_name(field)]


def require_fields(rows: Iterable[Row], fields: Sequence[str]) -> Iterator[Row]:
    """Streams the rows, once each field is seen in one of the first. A field in none is wrongly named."""
    rows, first, unseen = iter(rows), list[Row](), list(fields)
    while unseen and len(first) < _ROWS_SEARCHED and (row := next(rows, None)):
        first.append(row)
        unseen = [field for field in unseen if not row.has(field)]
    if unseen and (filled := next((row for row in first if not row.is_blank), None)):
        raise _field_error(filled, f"no field {unseen[0]!r}")
    yield from itertools.chain(first, rows)


def cell_text(value: Any) -> str:
    """Returns a number or a date as a spreadsheet shows it. Tables store whole numbers as floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else value)


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def listed(names: Any) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(names)[:30])


def _field_error(row: Row, problem: str) -> UserError:
    return UserError(
        f"{row.place}: {problem}; the row has {listed(row.values)}. Mend the row, or {FIELD_REMEDY}."
    )


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes it


def plain_value(value: Any) -> Any:
    """Returns a cell as Python's own types. pandas and NumPy have their own lists and missing values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [*map(plain_value, value)]
    return None if type(value).__name__ in ("NAType", "NaTType") else value
