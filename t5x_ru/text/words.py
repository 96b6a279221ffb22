"""Words, as the metrics count them."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

import regex

from t5x_ru.text.word_cache import cached_by_word

# Soft hyphens, zero-width characters, direction marks and variation selectors.
_INVISIBLE = r"\p{Default_Ignorable_Code_Point}"
WORD = regex.compile(rf"[\p{{L}}\p{{N}}]+(?:\p{{M}}+[\p{{L}}\p{{N}}]*|{_INVISIBLE}+[\p{{L}}\p{{N}}]+)*")
_PLAIN_WORD, _PUNCTUATION = re.compile("[0-9A-Za-zА-яЁё]+"), '.,:;!?()"«»'
_ACCENTS = r"\u0300-\u036f"
_ANY_MARK = regex.compile(f"[{_INVISIBLE}{_ACCENTS}ѐѝЀЍ]")
_INVISIBLE_RUN, _ACCENT_RUN = regex.compile(f"{_INVISIBLE}+"), regex.compile(f"[{_ACCENTS}]+")
_WITHOUT_GRAVE = str.maketrans("ѐѝЀЍ", "еиЕИ")  # Unicode composes these two with their stress mark


def without_marks(text: str) -> str:
    """Composes a text, and removes invisible characters and accents that make no letter, such as stress."""
    if not _ANY_MARK.search(text):
        return unicodedata.normalize("NFC", text)
    composed = unicodedata.normalize("NFC", _INVISIBLE_RUN.sub("", text))
    return _ACCENT_RUN.sub("", composed).translate(_WITHOUT_GRAVE)


def words_of(text: str) -> list[str]:
    """Lists the runs of letters and digits in any script, case folded and without marks."""
    return [*itertools.chain.from_iterable(map(_words_between_spaces, text.split()))]


def find_words(text: str) -> tuple[str, ...]:
    """Returns what `words_of` does, without a cache."""
    if _PLAIN_WORD.fullmatch(word := text.strip(_PUNCTUATION)):
        return (word.lower(),)
    return tuple(WORD.findall(without_marks(text).casefold()))


_words_between_spaces = cached_by_word(find_words)


def ngrams(words: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(n)), strict=False))


def ngrams_among(wanted: Iterable[tuple[str, ...]], words: Sequence[str], n: int) -> set[tuple[str, ...]]:
    """Returns those of the `wanted` n-grams that the words have. It lists none of the others."""
    return set(wanted).intersection(zip(*(words[start:] for start in range(n)), strict=False))
