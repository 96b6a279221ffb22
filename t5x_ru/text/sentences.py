"""Sentence boundaries, by razdel."""

import re
from collections.abc import Iterator

import regex
from razdel.segmenters import sokr
from razdel.segmenters.sentenize import DELIMITERS, SentSegmenter, SentSplit, SentSplitter

# razdel slows down more than linearly on a long line without sentence ends, so it gets pieces of one.
_LINE = re.compile(r"[^\n]{1,20000}(?=\n|$)|[^\n]{1,20000}(?<=[.!?])(?= )|[^\n]{1,20000}")
# The first letter after the end of a sentence, and an initial. These abbreviations seldom end one.
_END = r"""(?<!тыс)(?<!млн)(?<!млрд)(?<!трлн)(?<!\bкв)(?<!прим)(?:\.["'»”’)\]]*\s+[-–—]|[.!?…]["'»”’)\]]*)"""
_OPENING = re.compile(_END + r"""\s+["'«„“(\[]*\w|(?<![\w'’/-])\w(?=\.)""")
_CAPITALIZED = regex.compile(r"\b\p{Lu}\p{Ll}")  # which США and NUM are not
# razdel's marks and smileys, in a pattern that starts with a set of characters, and so is quick to search.
_DELIMITER = rf"([=:{re.escape(DELIMITERS)}](?:(?<=[=:;])-?[)(]{{1,3}}|(?<![=:])))"
_LAST_WORD = re.compile(r" ([А-яЁё]{2,})\Z|\A([А-яЁё]{10})\Z")  # of the ten characters that razdel looks at
_FIRST_WORD = re.compile(r"\s[А-ЯЁ]")
_ABBREVIATIONS = {*sokr.SOKRS, *sokr.HEAD_SOKRS, *sokr.INITIALS, *(pair[0] for pair in sokr.PAIR_SOKRS)}


class _Segmenter(SentSegmenter):
    """This is razdel's, spared the cases in which all its rules are known to agree."""

    def __init__(self) -> None:
        # It never ends a sentence without a space, or before a word in small letters.
        super().__init__(SentSplitter(_DELIMITER + r"(?=\s)(?!\s+[a-zа-яё]+(?![^\W\d]))"))

    def join(self, split: SentSplit) -> bool:
        if _FIRST_WORD.match(split.right):
            word = split.delimiter == "." and _LAST_WORD.search(split.left)
            is_plain = word and (word[1] or word[2]).lower() not in _ABBREVIATIONS
            if is_plain or (split.delimiter in "!?…" and split.left.strip()):
                return False
        return bool(super().join(split))


_sentenize = _Segmenter()


def find_sentences(text: str) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each sentence, reading past line breaks."""
    return _spans(_with_capitals(text))


def sentence_ends(text: str) -> list[int]:
    """Returns the place after each sentence. A line break ends one too."""
    lines = _LINE.finditer(_with_capitals(text))
    return [line.start() + stop for line in lines if line[0].strip() for _, stop in _spans(line[0])]


def split_sentences(text: str) -> list[str]:
    """Sentences that also end at every line break, which razdel alone would read past."""
    lines = zip(text.splitlines(), _with_capitals(text).splitlines(), strict=True)
    return [line[start:stop] for line, cased in lines if line.strip() for start, stop in _spans(cased)]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    return ((sentence.start, sentence.stop) for sentence in _sentenize(text))


def _with_capitals(text: str) -> str:
    """Gives a lower-cased text the capitals without which razdel ends no sentence. Its length stays."""
    if _CAPITALIZED.search(text):
        return text
    return _OPENING.sub(lambda found: found[0][:-1] + found[0][-1].upper()[0], text)
