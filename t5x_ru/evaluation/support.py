"""The words of a summary that its document lacks, above all numbers and names, which a model may invent."""

import collections
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import regex

from t5x_ru.text.stems import stem
from t5x_ru.text.word_cache import cached_by_word
from t5x_ru.text.words import WORD, ngrams, ngrams_among, without_marks

COPIED_RUN = 3  # words in a row
_NUMBER = r"\d{1,3}(?:[ \xa0\u202f\u2009]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,:]\d+)*"
_TOKEN, _IS_NUMBER = regex.compile(f"{_NUMBER}|{WORD.pattern}"), regex.compile(r"\d").match
_END, _BETWEEN, _FAR = r"[.!?…:\n]", r"""[\s"'«»„“”()\[\]—–*•-]""", 12  # so many between end a sentence too
_SENTENCE_START = re.compile(rf"(?:^|{_END}){_BETWEEN}*$")
_OPENER = regex.compile(
    rf"(?=\p{{Uppercase}})(?<=(?:\A|{_END}){_BETWEEN}{{0,{_FAR}}}|{_BETWEEN}{{{_FAR}}}){WORD.pattern}"
)
_SPELT = {
    "1": "один|одн(а|о|у|ого|ой|ому|им|ом)|one",
    "2": "дв(а|е|ух|ум|умя|ое|оих)|two",
    "3": "тр(и|ех|ем|емя|ое|оих)|three",
    "4": "четыр(е|ех|ем|ьмя)|четвер(о|ых)|four",
    "5": "пят(ь|и|ью|еро|ерых)|five",
    "6": "шест(ь|и|ью|еро|ерых)|six",
    "7": "сем(ь|и|еро|ерых)|seven",
    "8": "вос(емь|ьми|емью)|eight",
    "9": "девят(ь|и|ью)|nine",
    "10": "десят(ь|и|ью)|ten",
}
_SPELT_NUMBER = re.compile("|".join(f"(?P<n{digits}>{pattern})" for digits, pattern in _SPELT.items()))
_TIME_OR_DATE = re.compile(r"\d+(:\d+)+|\d+(\.\d+){2,}")


class Token(NamedTuple):
    start: int
    stop: int
    kind: Literal["number", "name", "word"]
    supported: bool  # the document has it, in some form
    copied: bool  # it is in a run of words that the document has as it stands


class Names:
    """A capital letter marks a name, but at the start of a sentence only usage elsewhere can tell."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._lead: collections.Counter[str] = collections.Counter()  # of capitals over small letters
        pieces, openers = collections.Counter[str](), collections.Counter[str]()
        for text in texts:
            pieces.update(text.split())
            openers.update(_OPENER.findall(text))
        for piece, count in pieces.items():
            for word in WORD.findall(piece):
                self._lead[_plain(word)] += count * (-1 if word.islower() else word[0].isupper())
        for word, count in openers.items():
            self._lead[_plain(word)] -= count * word[0].isupper()

    def has(self, word: regex.Match[str]) -> bool:
        if word[0].islower() or len(word[0]) < 2 or word[0] == word[0].lower():
            return False
        return not (word[0].istitle() and _opens_sentence(word)) or self._lead[_plain(word[0])] > 0


class DocumentWords:
    def __init__(self, text: str) -> None:
        self._text, self._words = text, [*map(_plain, _TOKEN.findall(text))]

    def judge(self, summary: str, names: Names) -> list[Token]:
        tokens = list(_TOKEN.finditer(summary))
        words = [_plain(token[0]) for token in tokens]
        copied = _covered(words, ngrams_among(ngrams(words, COPIED_RUN), self._words, COPIED_RUN))
        own = set(self._words)
        forms = set() if own.issuperset(words) else set().union(*map(_document_forms, own))
        return [
            Token(
                token.start(),
                token.end(),
                "number" if _IS_NUMBER(token[0]) else "name" if names.has(token) else "word",
                word in own or not forms.isdisjoint(_forms(word)),
                index in copied,
            )
            for index, (token, word) in enumerate(zip(tokens, words, strict=True))
        ]

    def copied_into(self, summaries: Iterable[str]) -> list[Token]:
        """Returns its own words, marked as copied where one of these summaries has them in a run."""
        runs = {
            run
            for one in summaries
            for run in ngrams([_plain(t[0]) for t in _TOKEN.finditer(one)], COPIED_RUN)
        }
        copied = _covered(self._words, runs)
        return [
            Token(token.start(), token.end(), "word", True, index in copied)
            for index, token in enumerate(_TOKEN.finditer(self._text))
        ]


def _covered(words: list[str], runs: set[tuple[str, ...]]) -> set[int]:
    starts = (start for start, run in enumerate(ngrams(words, COPIED_RUN)) if run in runs)
    return {start + offset for start in starts for offset in range(COPIED_RUN)}


@cached_by_word
def _forms(word: str) -> frozenset[str]:
    """Returns a word's forms.

    Two words match if they share one: the stemmer takes Иванова to Иванов, and that to Иван.
    """
    if word[0].isdecimal():
        digits = re.sub(r"\s", "", word)
        forms = {digits.replace(",", ".")}
        if re.fullmatch(r"\d{1,3}(,\d{3})+", digits):
            forms.add(digits.replace(",", ""))
        return frozenset(form.lstrip("0") or "0" for form in forms)
    spelt = _SPELT_NUMBER.fullmatch(word)
    return frozenset([word, stem(word), *([str(spelt.lastgroup)[1:]] if spelt else [])])


@cached_by_word
def _document_forms(word: str) -> frozenset[str]:
    """A document also supports each part of its times and dates."""
    parts = re.findall(r"\d+", word) if _TIME_OR_DATE.fullmatch(word) else []
    return _forms(word).union(*map(_forms, parts))


def _opens_sentence(word: regex.Match[str]) -> bool:
    before = word.string[max(word.start() - _FAR, 0) : word.start()]
    return _SENTENCE_START.search(before) is not None


@cached_by_word
def _plain(word: str) -> str:
    return (without_marks(word) or word).casefold().replace("ё", "е")
