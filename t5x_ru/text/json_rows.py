"""Streams the objects of JSON Lines, or of a JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from t5x_ru.errors import UserError
from t5x_ru.text import files
from t5x_ru.text.files import TextFile
from t5x_ru.text.rows import Row

_SPELLING = 7  # an escape like \u0430 takes six characters, and the row has other fields
_PIECE = 1 << 16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)
_LINES_REMEDY = "Give one whole object on each line, or one array of objects."
_ARRAY_REMEDY = "A JSON file must be one array of objects."


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text))


def json_rows(file: TextFile) -> Iterator[Row]:
    if file.beginning().startswith("["):
        yield from _Array(file)
        return
    for number, line in file.lines(_SPELLING):
        if line.strip():
            yield _row(_parse(line, file.place(number)), file.place(number), _LINES_REMEDY)


def _parse(line: str, place: str) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{place}: broken JSON at column {error.pos + 1} ({error.msg}). {_LINES_REMEDY}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{place}: broken JSON ({error}). {_LINES_REMEDY}") from None


class _Array:
    """Holds little more than the element being read, even if the whole file is one line."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._pieces = file, (piece for _, piece in file.pieces(_PIECE))
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[Row]:
        self._take("[")
        count = 0
        while self._peek() != "]":
            place = f"{self._file.place(self._line)} (object {(count := count + 1)})"
            yield _row(self._value(place), place, _ARRAY_REMEDY)
            if self._peek() != "]":
                self._take(",")
        self._take("]")
        self._take("")

    def _value(self, place: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > _SPELLING * files.MAX_DOCUMENT_CHARACTERS:
                    raise files.too_long(place) from None
                if not (cut_off and self._fill()):
                    self._move(error.pos)
                    raise self._broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (RecursionError, ValueError) as error:
                raise self._broken(str(error)) from None
            else:
                self._move(end)
                return value

    def _peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            raise self._broken(f"{found!r} follows" if found else "the file ends before the array does")
        self._move(self._at + len(mark))

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Doubles what is unread, so that a long element is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        while added <= max(len(parts[0]), _PIECE) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def _broken(self, cause: str) -> UserError:
        return UserError(f"{self._file.place(self._line)}: broken JSON ({cause}). {_ARRAY_REMEDY}")


def _row(value: Any, place: str, remedy: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{place}: not a JSON object. {remedy}")
    return Row(value, place)
