"""Remembers a function's result for each word. Most of any text is words that have been seen before."""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_MOST_WORDS, _LONGEST_WORD = 1 << 19, 48


class _WordCache(dict[str, Result]):
    def __init__(self, function: Callable[[str], Result]) -> None:
        self._function = function

    def __missing__(self, word: str) -> Result:
        result = self._function(word)
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = result
        return result


def cached_by_word(function: Callable[[str], Result]) -> Callable[[str], Result]:
    """Unlike `functools.lru_cache`, it keeps no long string, so its memory is bounded on any text."""
    return _WordCache(function).__getitem__
