"""How well sentences stand for the rest of their passage: ROUGE-1 F over word stems."""

import numpy as np
from jaxtyping import Float, Int

Counts = Int[np.ndarray, "sentences stems"]


def count_stems(stems: Int[np.ndarray, "words"], bounds: Int[np.ndarray, "sentences+1"]) -> Counts:
    """Counts each stem in each sentence. Only the stems that the passage has get a column."""
    own = stems[bounds[0] : bounds[-1]]
    columns = np.bincount(own, minlength=1).astype(bool).cumsum()
    shape = len(bounds) - 1, int(columns[-1])
    rows = np.arange(shape[0]).repeat(bounds[1:] - bounds[:-1])
    return np.bincount(rows * shape[1] + columns.take(own) - 1, minlength=shape[0] * shape[1]).reshape(shape)


def against_rest(
    parts: Counts, whole: Int[np.ndarray, "stems"], unique: bool
) -> Float[np.ndarray, "sentences"]:
    """Scores each part against the whole without it. With `unique`, a stem counts once on each side."""
    rest = whole - parts
    if unique:
        parts, rest = parts > 0, rest > 0
    return 2 * np.minimum(parts, rest).sum(1) / np.maximum(parts.sum(1) + rest.sum(1), 1)


def independently(
    counts: Counts, wanted: int, unique: bool, noise: Float[np.ndarray, "sentences"]
) -> list[int]:
    """Returns the best sentences, each scored alone. Of equals, the earlier comes first."""
    scores = against_rest(counts, counts.sum(0), unique) * noise
    return (-scores).argsort(kind="stable")[:wanted].tolist()


def sequentially(
    counts: Counts, wanted: int, unique: bool, noise: Float[np.ndarray, "sentences"]
) -> list[int]:
    """Adds, one at a time, the sentence with which those already chosen score best together."""
    chosen: list[int] = []
    whole = counts.sum(0)
    for _ in range(wanted):
        scores = against_rest(counts + counts[chosen].sum(0), whole, unique)
        # Noise falls on what a sentence adds. On the whole score, it would soon drown the differences.
        base = against_rest(counts[chosen].sum(0, keepdims=True), whole, unique)
        gains = (scores - base) * noise
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
    return chosen
