"""Draws a sample of bounded size, evenly from a stream of any length."""

import heapq
import logging
import random
from collections.abc import Iterable

from t5x_ru.errors import UserError

log = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 50_000_000  # SentencePiece's trainer takes about 40 bytes for each
_LEAST_COST = 20  # characters, so that very short texts are bounded too


def sample_texts(texts: Iterable[str], characters: int) -> list[str]:
    """Returns texts of at most so many characters in all, in their order. Each is as likely as any other.

    Every text draws a seeded number, and those with the highest that fit together stay.
    """
    generator, kept, size, seen, least = random.Random(0), list[tuple[float, int, str]](), 0, 0, -1.0
    for index, text in enumerate(texts):
        seen += len(text)
        if (draw := generator.random()) > least:
            heapq.heappush(kept, (draw, index, text))
            size += max(len(text), _LEAST_COST)
            while size > characters:
                least, _, dropped = heapq.heappop(kept)
                size -= max(len(dropped), _LEAST_COST)
    if least >= 0 and not kept:
        raise UserError(f"No text fits a sample of {characters:,} characters; raise --characters.")
    if least >= 0:
        log.info("The vocabulary is learnt from %s of the %s characters.", f"{size:,}", f"{seen:,}")
    return [text for _, _, text in sorted(kept, key=lambda one: one[1])]
