"""Snowball's stems of Russian and English words, as NLTK gives them."""

import functools
import itertools
import re
import threading
from collections.abc import Callable

import Stemmer

from t5x_ru.text.word_cache import cached_by_word
from t5x_ru.text.words import find_words

_RUSSIAN = re.compile("[а-я]+")
# NLTK stems a word in Latin letters, and for about one in 2,000 gets another stem than Snowball's own code,
# which is 50 times as fast. All those words are among these. Scores and caches keep to NLTK's.
_SPELT_OTHERWISE = re.compile("ъ|ьь|шч|ющая|ейш|ю[ейю]|ц[ья]|(?<![аеиоуыэюя])й|^[^аеиоуыэюя]*$")
_snowball, _ONE_WORD = Stemmer.Stemmer("russian", 0), threading.Lock()


def stems_of(text: str) -> list[str]:
    """Lists the runs of letters and digits in any script, case folded. Russian and English are stemmed."""
    return [*itertools.chain.from_iterable(map(_stems_between_spaces, text.split()))]


@cached_by_word
def _stems_between_spaces(text: str) -> tuple[str, ...]:
    return tuple(map(stem, find_words(text)))


@cached_by_word
def stem(word: str) -> str:
    if word.isascii():
        return _nltk("english")(word)
    if not _RUSSIAN.fullmatch(plain := word.replace("ё", "е")):
        return word
    if _SPELT_OTHERWISE.search(plain):
        return _nltk("russian")(plain)
    with _ONE_WORD:
        return _snowball.stemWord(plain)


@functools.cache
def _nltk(language: str) -> Callable[[str], str]:
    from nltk.stem.snowball import SnowballStemmer  # a second to import, which most commands do without

    return SnowballStemmer(language).stem
