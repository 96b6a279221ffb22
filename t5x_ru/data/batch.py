"""What a model is given: rows of tokens, each holding one example or several packed together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from t5x_ru.text.framing import Tokens

Example = tuple[Tokens, Tokens]


class Lengths(NamedTuple):
    """Tokens in a row, special ones counted."""

    inputs: int
    targets: int


class Batch(NamedTuple):
    """Segments number a row's examples from 1. Segment 0 is padding, whatever token stands there."""

    inputs: Int[Any, "batch input"]
    input_segments: Int[Any, "batch input"]
    targets: Int[Any, "batch target"]
    target_segments: Int[Any, "batch target"]


def fill_rows(
    rows: Sequence[Sequence[Tokens]], length: int
) -> tuple[Int[np.ndarray, "batch length"], Int[np.ndarray, "batch length"]]:
    """Lays each row's sequences end to end. Returns tokens and segments."""
    tokens, segments = np.zeros((2, len(rows), length), np.int32)
    for row, sequences in enumerate(rows):
        start = 0
        for number, sequence in enumerate(sequences, 1):
            stop = start + len(sequence)
            tokens[row, start:stop], segments[row, start:stop] = sequence, number
            start = stop
    return tokens, segments


def make_batch(rows: Sequence[Sequence[Example]], lengths: Lengths) -> Batch:
    return Batch(
        *fill_rows([[inputs for inputs, _ in row] for row in rows], lengths.inputs),
        *fill_rows([[targets for _, targets in row] for row in rows], lengths.targets),
    )
