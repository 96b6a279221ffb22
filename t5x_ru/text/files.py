"""From a user's file to clean text: gzip, encodings, line ends and the limit on size."""

import contextlib
import functools
import gzip
import io
import itertools
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import charset_normalizer

from t5x_ru.errors import UserError

log = logging.getLogger(__name__)

MAX_DOCUMENT_CHARACTERS = 20_000_000  # "War and Peace" has about 3 million
_ENCODINGS = ["utf_8", "utf_16", "cp1251", "koi8_r"]
_SURROGATE = re.compile("[\ud800-\udfff]")


def clean_text(text: str, place: str) -> str:
    """The text as every model gets it: composed Unicode, plain line breaks, and empty if it is blank."""
    check_size(len(text), place)
    if _SURROGATE.search(text):
        raise UserError(f"{place}: holds half of a surrogate pair (a cut emoji?); remove it.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n")) if text.strip() else ""


def printable(text: str) -> str:
    """For a terminal, on one line: control characters are shown, and not obeyed."""
    return "".join(
        letter
        if letter.isprintable()
        else {"\n": " ↵ "}.get(letter, " " if letter.isspace() else ascii(letter)[1:-1])
        for letter in text
    )


def check_size(characters: int, place: str) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise too_long(place)


def too_long(place: str) -> UserError:
    return UserError(f"{place}: longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it.")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}; check the path.")
    try:
        with cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}); fetch or compress it again.") from None


class TextFile:
    """Decoded text that knows its place, for messages. Every kind of line end reads as "\\n"."""

    def __init__(self, stream: IO[bytes], name: str, encoding: str | None) -> None:
        self.name, self.encoding = name, encoding or _detect_encoding(stream)
        if self.encoding == "koi8-r" and not encoding:
            _note_rare(name)
        try:
            # Undecodable bytes become surrogates, so that the message can name their line.
            self._text = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")
        except LookupError:
            raise UserError(f"Unknown encoding {encoding!r}; try utf-8, utf-16 or cp1251.") from None

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def pieces(self, most: int) -> Iterator[tuple[int, str]]:
        """From the start: each line with its number, in parts if it has more than `most` characters."""
        self._text.seek(0)
        number, fresh = 0, True
        try:
            while piece := self._text.readline(most):
                number += fresh
                if "\0" in piece or _SURROGATE.search(piece):
                    problem = f"{self.place(number)}: not valid {self.encoding} text"
                    raise UserError(f"{problem}; mend the line, or set --encoding.")
                yield number, piece.removeprefix("\ufeff") if fresh else piece
                fresh = piece.endswith("\n")
        except UnicodeError:
            raise UserError(
                f"{self.name} is not valid {self.encoding} text; set --encoding, or save it as UTF-8."
            ) from None

    def lines(self, spelling: int = 1) -> Iterator[tuple[int, str]]:
        """`spelling` is how many characters the format may take to write one."""
        most, last = spelling * MAX_DOCUMENT_CHARACTERS + 2, 0
        for number, line in self.pieces(most):
            if len(line) == most or number == last:
                raise too_long(self.place(number))
            last = number
            yield number, line

    def beginning(self) -> str:
        """Its first few lines that are not blank, or the start of a long one."""
        filled = (piece for _, piece in self.pieces(4096) if piece.strip())
        return "".join(itertools.islice(filled, 3)).lstrip()

    def whole(self) -> str:
        lines, size = [], 0
        for _, line in self.lines():
            lines.append(line)
            check_size(size := size + len(line), self.name)
        return clean_text("".join(lines), self.name)


@contextlib.contextmanager
def open_text(source: Path | IO[bytes], encoding: str | None) -> Iterator[TextFile]:
    if not isinstance(source, Path):
        content = source.read(4 * MAX_DOCUMENT_CHARACTERS + 8)
        check_size(len(content) // 4 - 1, "standard input")
        yield TextFile(io.BytesIO(content), "standard input", encoding)
        return
    with open_bytes(source) as stream:
        yield TextFile(stream, str(source), encoding)


@functools.lru_cache(4)
def _note_rare(name: str) -> None:
    log.warning(
        "%s is read as KOI8-R, which other old encodings resemble; if it is not, set --encoding.", name
    )


def _detect_encoding(stream: IO[bytes]) -> str:
    head = stream.read(1 << 20)
    if stream.read(1):  # the sample must not end within a character, of UTF-16 either
        head = head[: max(map(head.rfind, b" \n,"))]
        head = head[: len(head) & ~1] if b"\0" in head else head
    stream.seek(0)
    # Bytes are not valid UTF-8 by chance, though the library ranks it low if the text is full of codes.
    matches = charset_normalizer.from_bytes(
        head, threshold=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    names = [match.encoding for match in matches if match.encoding == "utf_8" or match.chaos < 0.2]
    return "utf-8" if "utf_8" in names or not names else names[0].replace("_", "-")
