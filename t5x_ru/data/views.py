"""The examples of a block of documents: their own summaries, or what an objective makes of their text."""

import dataclasses
from typing import Protocol

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example, Lengths
from t5x_ru.data.cache import Block, Shard
from t5x_ru.errors import UserError
from t5x_ru.objectives.interface import Objective, Room
from t5x_ru.objectives.marks import Marks
from t5x_ru.objectives.passages import Outline, Passage
from t5x_ru.text.framing import Framing

Keys = Int[np.ndarray, "examples 4"]  # two ranges of a shard's arrays
Sizes = Int[np.ndarray, "examples 2"]
_NOTHING = np.zeros(0, int)


class View(Protocol):
    @property
    def lengths(self) -> Lengths: ...

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        """Where each example lies, and the most tokens that it can have. No token is read."""

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example: ...


@dataclasses.dataclass(frozen=True)
class Pairs:
    framing: Framing
    lengths: Lengths

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        ends = block.ends()[:, :2]
        keys = np.stack([ends[:-1], ends[1:]], axis=2).reshape(-1, 4)
        return keys, np.minimum(np.diff(ends, axis=0) + self.framing.sizes, self.lengths)

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example:
        inputs, targets = (
            shard.read(array, start, min(stop, start + length))
            for array, start, stop, length in zip(
                Lengths._fields, key[::2], key[1::2], self.lengths, strict=True
            )
        )
        return self.framing.around((inputs, targets), self.lengths)


@dataclasses.dataclass(frozen=True)
class Noising:
    framing: Framing
    lengths: Lengths
    objective: Objective
    marks: Marks

    def __post_init__(self) -> None:
        if min(self.room) < 4:
            raise UserError(
                f"TASK_FEATURE_LENGTHS {self.lengths._asdict()} is too short to pretrain with; raise it."
            )
        self.objective.check(self.room, self.marks)

    @property
    def room(self) -> Room:
        return Room(
            self.lengths.inputs - self.framing.inputs.size, self.lengths.targets - self.framing.targets.size
        )

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        documents, _, sentences = block.ends().T
        bounds = (
            block.shard.read("sentences", sentences[0], sentences[-1] + 1)[:, 0]
            if self.objective.needs_sentences
            else _NOTHING
        )
        spans, sizes = self.objective.layout(Outline(documents, bounds), self.room)
        touched = [
            np.searchsorted(bounds, spans[:, 0], "right") - 1,
            np.searchsorted(bounds, spans[:, 1]) + 1,
        ]
        return np.column_stack([spans, *(sentences[0] + touched)]), sizes + self.framing.sizes

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example:
        start, stop, first, end = key
        passage = Passage(self.marks.disarm(shard.read("inputs", start, stop)), _NOTHING, _NOTHING, _NOTHING)
        if self.objective.needs_sentences:
            bounds, words = shard.read("sentences", first, end).T
            passage = Passage(
                passage.tokens, bounds - start, shard.read("stems", words[0], words[-1]), words - words[0]
            )
        inputs, targets, masked = self.objective(passage, self.room, self.marks, np.random.default_rng(seed))
        framed = self.framing.inputs.around(inputs), self.framing.targets.around(targets)
        return (
            framed if masked is None else (*framed, masked + np.array([len(self.framing.inputs.before), 0]))
        )
