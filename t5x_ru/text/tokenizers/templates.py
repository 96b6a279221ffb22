"""The special tokens that a model expects around a text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Tokens = Int[np.ndarray, "length"] | Sequence[int]


class Template(NamedTuple):
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)

    def around(self, tokens: Tokens, length: int | None = None) -> Int[np.ndarray, "length"]:
        """Puts `tokens` in the template, at most `length` together. The cut never takes the template."""
        kept = tokens if length is None else tokens[: length - self.size]
        return np.concatenate((self.before, kept, self.after), dtype=np.int32, casting="unsafe")

    def shortened(self, framed: Tokens, length: int) -> Int[np.ndarray, "length"]:
        return self.around(framed[len(self.before) : len(framed) - len(self.after)], length)


NO_TEMPLATE = Template((), ())


class Templates(NamedTuple):
    inputs: Template
    targets: Template

    @property
    def sizes(self) -> tuple[int, int]:
        return self.inputs.size, self.targets.size

    def around(self, example: tuple[Tokens, Tokens], lengths: tuple[int, int]) -> tuple[Tokens, Tokens]:
        return self.inputs.around(example[0], lengths[0]), self.targets.around(example[1], lengths[1])
