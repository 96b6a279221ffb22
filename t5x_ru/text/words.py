"""Words, as the metrics count them."""

import re
import unicodedata
from collections.abc import Sequence

# A stress accent would otherwise split its word in two.
WORD = re.compile(r"[^\W_]+(?:\u0301[^\W_]*)*")


def words_of(text: str) -> list[str]:
    """Runs of letters and digits in any script, case folded."""
    return WORD.findall(unicodedata.normalize("NFC", text).replace("\u0301", "").casefold())


def ngrams(words: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(n)), strict=False))
