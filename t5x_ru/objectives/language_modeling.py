"""GPT's objective: write each token from those before it.

A document is read as if the end token stood before it and after it, and is cut into rows. The one input of
each is the token before its targets, so that every token is predicted exactly once.
"""

import dataclasses
import itertools

import numpy as np

from t5x_ru.objectives.interface import Layout, Noised, Objective, Room
from t5x_ru.objectives.marks import Marks
from t5x_ru.objectives.passages import Outline, Passage
from t5x_ru.text.framing import NO_FRAME, Framing


@dataclasses.dataclass(frozen=True)
class LanguageModeling(Objective):
    name = "language_modeling"
    reads_inputs = False

    @property
    def needs_sentences(self) -> bool:
        return False

    def frames(self, usual: Framing) -> Framing:
        return Framing(NO_FRAME, NO_FRAME)

    def row(self, inputs: int, targets: int) -> tuple[int, int]:
        return max(targets // 32, 4), targets  # an input for each passage that may share the row

    def target_room(self, input_room: int) -> int:
        return input_room

    def check(self, room: Room, marks: Marks) -> None:
        """Any vocabulary serves."""

    def layout(self, outline: Outline, room: Room) -> Layout:
        rows = [
            (max(start - 1, first), min(start + room.targets, end), 1, min(room.targets, end + 1 - start))
            for first, end in itertools.pairwise(outline.documents.tolist())
            if end > first
            for start in range(first, end + 1, room.targets)
        ]
        return Layout(*np.hsplit(np.array(rows, int).reshape(-1, 4), 2))

    def __call__(self, passage: Passage, room: Room, marks: Marks, random: np.random.Generator) -> Noised:
        end = [marks.vocabulary.eos_id]
        tokens = np.array([*end * passage.opens, *passage.tokens, *end * passage.closes], np.int32)
        return Noised(tokens[:1], tokens[1 : 1 + room.targets])
