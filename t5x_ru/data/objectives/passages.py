"""Cuts documents into passages at sentence ends. Bounds are token offsets, one more than the parts."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Outline(NamedTuple):
    """This is a block of documents, end to end. Every document's bound is a sentence's too."""

    documents: Int[np.ndarray, "documents+1"]
    sentences: Int[np.ndarray, "sentences+1"]


class Passage(NamedTuple):
    tokens: Int[np.ndarray, "length"]
    # Of the sentences that it touches, from its first token. Those of a split one lie outside it.
    sentence_bounds: Int[np.ndarray, "sentences+1"]
    stems: Int[np.ndarray, "words"]  # a number for each word, the same for words of the same stem
    stem_bounds: Int[np.ndarray, "sentences+1"]
    opens: bool = True  # its document
    closes: bool = True
    summary: Int[np.ndarray, "summary"] | None = None  # of its document, for an objective that needs that

    def sentences(self, longest: int) -> Int[np.ndarray, "bounds"]:
        """Returns the bounds of its own sentences, split as `split_long` split them for the layout."""
        if self.sentence_bounds[0] == 0 and self.sentence_bounds[-1] == len(self.tokens) <= longest:
            return self.sentence_bounds
        bounds = split_long(self.sentence_bounds, longest)
        return bounds[(bounds >= 0) & (bounds <= len(self.tokens))]

    def stems_at(self, bounds: Int[np.ndarray, "bounds"]) -> Int[np.ndarray, "bounds"]:
        """Returns the same bounds in `stems`. The parts of a split sentence share its words in proportion."""
        return np.interp(bounds, self.sentence_bounds, self.stem_bounds).round().astype(int)


def split_long(bounds: Int[np.ndarray, "sentences+1"], longest: int) -> Int[np.ndarray, "bounds"]:
    """Divides each sentence of more than `longest` tokens into equal parts, which then count as sentences."""
    lengths = bounds[1:] - bounds[:-1]
    extra = [
        bounds[index] + np.arange(1, parts) * lengths[index] // parts
        for index in (lengths > longest).nonzero()[0]
        for parts in [-(-lengths[index] // longest)]
    ]
    return np.sort(np.concatenate([bounds, *extra])) if extra else bounds


def cut(outline: Outline, capacity: int, longest: int, least: int = 1) -> Iterator[list[int]]:
    """Yields the sentence bounds of each passage: as many whole sentences of one document as fit `capacity`.

    A document's last passage reaches back into the one before if it has fewer than `least` sentences.
    A document that has fewer is left out.
    """
    bounds = split_long(outline.sentences, longest)
    firsts, ends = np.searchsorted(bounds, outline.documents).tolist(), bounds.tolist()
    for first, last in itertools.pairwise(firsts):
        start = first
        while start < last and last - first >= least:
            start = min(start, last - least)
            stop = bisect.bisect_right(ends, ends[start] + capacity, start, last + 1) - 1
            yield ends[start : stop + 1]
            start = stop
