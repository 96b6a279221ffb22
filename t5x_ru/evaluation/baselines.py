"""Summaries that need no model. A model is worth its compute only if it beats them."""

import functools
import itertools
from collections.abc import Callable

import razdel


def lead(text: str, count: int) -> str:
    """The first sentences. As in published lead scores, a line break alone does not end one."""
    return " ".join(sentence.text for sentence in itertools.islice(razdel.sentenize(text), count))


BASELINES: dict[str, Callable[[str], str]] = {
    "lead1": functools.partial(lead, count=1),
    "lead3": functools.partial(lead, count=3),
}
