"""Reads users' files: JSON Lines and plain text, gzipped or not."""

import dataclasses
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import charset_normalizer

from t5x_ru.errors import UserError

MAX_DOCUMENT_CHARACTERS = 20_000_000  # "War and Peace" has about 3 million
_TEXT_PIECE_CHARACTERS = 50_000
TABLE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
_UNREAD_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".docx", ".pdf", ".zip")
_ENCODINGS = ["utf_8", "utf_16", "cp1251", "koi8_r"]
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a user's table keeps documents and summaries. Without an `encoding`, it is detected."""

    source_field: str = "text"
    target_field: str = "summary"
    encoding: str | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    place: str

    def has(self, field: str) -> bool:
        return bool(self._keys(field))

    def text(self, field: str) -> str:
        """The field as clean text; empty if it is null."""
        keys = self._keys(field)
        if len(keys) != 1:
            problem = "more than one field like" if keys else "no field"
            found = ", ".join(map(repr, self.values))
            raise UserError(
                f"{self.place}: {problem} {field!r}; the row has {found}. "
                "Mend the row, or name the fields with --source-field and --target-field."
            )
        value = self.values[keys[0]]
        if value is None:
            return ""
        if not isinstance(value, str):
            raise UserError(f"{self.place}: {field!r} must be a string, not {json.dumps(value)[:40]}.")
        return clean_text(value, f"{self.place}, {field!r}")

    def _keys(self, field: str) -> list[str]:
        if field in self.values:
            return [field]
        return [key for key in self.values if key.strip().casefold() == field.strip().casefold()]


def clean_text(text: str, place: str) -> str:
    """The text as every model gets it: composed Unicode, plain line breaks, and empty if it is blank."""
    _check_size(len(text), place)
    if _SURROGATE.search(text):
        raise UserError(f"{place}: holds half of a surrogate pair (a cut emoji?); remove it.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")) if text.strip() else ""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path, encoding: str | None = None) -> bool:
    """Whether the file is meant as rows, even in a format that `read_rows` will refuse."""
    if suffix_of(path) in TABLE_SUFFIXES + _UNREAD_SUFFIXES:
        return True
    if suffix_of(path) == ".txt" or not path.is_file():
        return False
    with _open(path) as stream:
        return looks_like_rows(
            next((line for _, line in _lines(stream, str(path), encoding) if line.strip()), "")
        )


def looks_like_rows(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*"[^"]*"\s*:', text))


def read_rows(paths: Iterable[Path], encoding: str | None = None, keep_blank: bool = False) -> Iterator[Row]:
    """Streams the files' JSON objects. A row with every value blank is no row, unless `keep_blank`."""
    for path in paths:
        if suffix_of(path) in _UNREAD_SUFFIXES:
            raise UserError(f"{path}: {suffix_of(path)} files are not read; save the data as JSON Lines.")
        with _open(path) as stream:
            for place, line in _lines(stream, str(path), encoding):
                values = _parse(line, place) if line.strip() else {}
                if any(keep_blank or (value is not None and str(value).strip()) for value in values.values()):
                    yield Row(values, place)


def read_pairs(paths: Iterable[Path], layout: Layout) -> Iterator[tuple[str, str]]:
    """Streams (document, summary), blank ones included."""
    for row in read_rows(paths, layout.encoding):
        yield row.text(layout.source_field), row.text(layout.target_field)


def read_examples(path: Path, layout: Layout, summaries: bool) -> Iterator[tuple[str, str]]:
    """Streams what a token cache is built from. Without `summaries`, a text file serves too."""
    if summaries:
        yield from read_pairs([path], layout)
    elif is_table(path, layout.encoding):
        yield from ((row.text(layout.source_field), "") for row in read_rows([path], layout.encoding))
    else:  # of any size: it is taken as documents of many whole lines
        lines: list[str] = []
        size = 0
        for line in read_texts([path], layout):
            lines.append(line)
            if (size := size + len(line)) >= _TEXT_PIECE_CHARACTERS:
                yield "".join(lines).strip(), ""
                lines, size = [], 0
        if "".join(lines).strip():
            yield "".join(lines).strip(), ""


def read_texts(paths: Iterable[Path], layout: Layout) -> Iterator[str]:
    """Streams all the text there is: documents, summaries where rows have them, and text files whole."""
    for path in paths:
        if not is_table(path, layout.encoding):
            with _open(path) as stream:
                yield from (
                    clean_text(line, place) or "\n"
                    for place, line in _lines(stream, str(path), layout.encoding)
                )
            continue
        for row in read_rows([path], layout.encoding):
            yield row.text(layout.source_field)
            if row.has(layout.target_field):
                yield row.text(layout.target_field)


def read_document(source: Path | IO[bytes], encoding: str | None = None) -> str:
    """A text file or a stream, as one document."""
    name = str(source) if isinstance(source, Path) else "standard input"
    with _open(source) if isinstance(source, Path) else io.BytesIO(source.read()) as stream:
        lines, size = [], 0
        for _, line in _lines(stream, name, encoding):
            lines.append(line)
            size += len(line)
            _check_size(size, name)
    return clean_text("".join(lines), name)


def _open(path: Path) -> IO[bytes]:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}; check the path.")
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _lines(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields each line with its place, for messages."""
    number = 0
    try:
        encoding = encoding or _detect_encoding(stream)
        # Undecodable bytes become surrogates, so that the message can name their line.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            while line := text.readline(MAX_DOCUMENT_CHARACTERS + 1):
                number += 1
                place = f"{name}, line {number}"
                _check_size(len(line), place)
                if "\0" in line or _SURROGATE.search(line):
                    raise UserError(f"{place}: not valid {encoding} text; mend the line, or set --encoding.")
                yield place, line.removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}; try utf-8, utf-16 or cp1251.") from None
    except UnicodeError:
        raise UserError(
            f"{name} is not valid {encoding} text; set --encoding, or save it as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{name} is not a whole gzip file ({error}); fetch or compress it again.") from None


def _detect_encoding(stream: IO[bytes]) -> str:
    head = stream.read(1 << 20) + stream.readline(4 * MAX_DOCUMENT_CHARACTERS)
    if head.endswith(b"\n") and stream.read(1) == b"\0":  # the other half of a UTF-16 line break
        head += b"\0"
    stream.seek(0)
    match = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS).best()
    return (match.encoding if match else "utf_8").replace("_", "-")


def _check_size(characters: int, place: str) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise UserError(
            f"{place}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it."
        )


def _parse(line: str, place: str) -> dict[str, Any]:
    remedy = "JSON Lines has one whole object on each line."
    try:
        values = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: broken JSON at column {error.pos + 1} ({error.msg}). {remedy}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{place}: broken JSON ({error}). {remedy}") from None
    if not isinstance(values, dict):
        raise UserError(f"{place}: not a JSON object. {remedy}")
    return values
