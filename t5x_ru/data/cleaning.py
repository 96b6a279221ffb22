"""Signs that a row is unfit to train on, after the cleaning of C4 (Raffel et al., arXiv 1910.10683)."""

import functools
import hashlib
from collections.abc import Container, Sequence
from typing import Any

_LEAST_CHARACTERS, _MOST_CHARACTERS = 100, 600  # from which a text's language is told
_LEAST_CONFIDENCE = 0.9


def is_short(text: str, summaries: Sequence[str]) -> bool:
    """Tells whether the text has no more words than the summary that training would take."""
    words = len(summaries[0].split()) if summaries else 0
    return bool(words) and len(text.split(maxsplit=words)) <= words


def language_of(text: str) -> str:
    """Returns the ISO 639 code of the language in the middle of the text, or "" if that is in doubt."""
    if len(text) < _LEAST_CHARACTERS:
        return ""
    start = max(len(text) - _MOST_CHARACTERS, 0) // 2
    language, confidence = _identifier().classify(text[start : start + _MOST_CHARACTERS])
    return language if confidence >= _LEAST_CONFIDENCE else ""


def known_languages() -> list[str]:
    return _identifier().labels


def hash_line(line: str) -> bytes:
    """Returns 8 bytes that stand for a line, or none for a blank one."""
    return hashlib.blake2b(line.encode(), digest_size=8).digest() if (line := line.strip()) else b""


def without_lines(text: str, hashes: Container[bytes]) -> str:
    return "\n".join(line for line in text.split("\n") if hash_line(line) not in hashes)


@functools.cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
