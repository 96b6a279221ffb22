"""The examples of a block of documents: their own summaries, or what an objective makes of their text."""

import dataclasses
from typing import Protocol

import numpy as np
from jaxtyping import Int

from t5x_ru.data.batch import Example, Lengths
from t5x_ru.data.cache import Block, Shard
from t5x_ru.data.objectives.interface import Capacity, Objective
from t5x_ru.data.objectives.passages import Outline, Passage
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.errors import UserError
from t5x_ru.text.tokenizers.templates import Templates

Keys = Int[np.ndarray, "examples bounds"]  # ranges of a shard's arrays
Sizes = Int[np.ndarray, "examples 2"]
_NOTHING = np.zeros(0, int)


class FeatureConverter(Protocol):
    @property
    def lengths(self) -> Lengths: ...

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        """Returns where each example lies, and the most tokens that it can have. No token is read."""

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example: ...


@dataclasses.dataclass(frozen=True)
class PairConverter:
    templates: Templates
    lengths: Lengths
    together: int | None = None  # the most tokens of an example, if its text and summary share positions

    def kept(self, sizes: Sizes) -> Sizes:
        """Returns the lengths to which examples of these sizes are cut.

        If the two are too long together, the text gives way.
        """
        inputs, targets = np.minimum(sizes, self.lengths).T
        if self.together:
            targets = np.minimum(targets, self.together - self.templates.inputs.size - 1)
            inputs = np.minimum(inputs, self.together - targets)
        return np.stack([inputs, targets], axis=1)

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        ends = block.ends()[:, :2]
        keys = np.stack([ends[:-1], ends[1:]], axis=2).reshape(-1, 4)
        return keys, self.kept(np.diff(ends, axis=0) + self.templates.sizes)

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example:
        (lengths,) = self.kept(np.subtract([key[1::2]], key[::2]) + self.templates.sizes).tolist()
        inputs, targets = (
            shard.read(array, start, min(stop, start + length))
            for array, start, stop, length in zip(Lengths._fields, key[::2], key[1::2], lengths, strict=True)
        )
        return Example(*self.templates.around((inputs, targets), lengths))


def target_length(objective: Objective, templates: Templates, inputs: int) -> int:
    """Returns the target length that suits an input length, special tokens counted."""
    templates = objective.templates(templates)
    return objective.target_capacity(inputs - templates.inputs.size) + templates.targets.size


class ObjectiveConverter:
    def __init__(
        self, templates: Templates, lengths: Lengths, objective: Objective, special_tokens: SpecialTokens
    ) -> None:
        self.templates, self.lengths = objective.templates(templates), Lengths(*objective.row(*lengths))
        self.objective, self.special_tokens = objective, special_tokens
        self.capacity = Capacity(*np.subtract(self.lengths, self.templates.sizes).tolist())
        if any(capacity < 4 for capacity, length in zip(self.capacity, self.lengths, strict=True) if length):
            raise UserError(
                f"TASK_FEATURE_LENGTHS {lengths._asdict()} is too short to pretrain with; raise it."
            )
        objective.check(self.capacity, special_tokens)

    def survey(self, block: Block) -> tuple[Keys, Sizes]:
        documents, _, sentences = (ends := block.ends()).T
        bounds = (
            block.shard.read("sentences", sentences[0], sentences[-1] + 1)[:, 0]
            if self.objective.needs_sentences
            else _NOTHING
        )
        spans, sizes = self.objective.layout(Outline(documents, bounds), self.capacity)
        touched = [
            np.searchsorted(bounds, spans[:, 0], "right") - 1,
            np.searchsorted(bounds, spans[:, 1]) + 1,
        ]
        owners = np.searchsorted(documents, spans[:, 0], "right") - 1
        keys = [spans, *(sentences[0] + touched), ends[owners, :2], ends[owners + 1, :2]]
        return np.column_stack(keys), sizes + self.templates.sizes

    def example(self, shard: Shard, key: list[int], seed: list[int]) -> Example:
        start, stop, first, end, text_start, summary_start, text_stop, summary_stop = key
        tokens, edges = (
            self.special_tokens.disarm(shard.read("inputs", start, stop)),
            (start == text_start, stop == text_stop),
        )
        passage = Passage(tokens, _NOTHING, _NOTHING, _NOTHING, *edges)
        if self.objective.needs_sentences:
            bounds, words = shard.read("sentences", first, end).T
            stems = shard.read("stems", words[0], words[-1]) if self.objective.needs_stems else _NOTHING
            passage = Passage(tokens, bounds - start, stems, words - words[0], *edges)
        if self.objective.needs_summaries:
            passage = passage._replace(summary=shard.read("targets", summary_start, summary_stop))
        inputs, targets, masked = self.objective(
            passage, self.capacity, self.special_tokens, np.random.default_rng(np.array(seed, np.uint32))
        )
        framed = self.templates.inputs.around(inputs), self.templates.targets.around(targets)
        if masked is None:
            return Example(*framed)
        return Example(*framed, masked[:, 0] + len(self.templates.inputs.before), masked[:, 1])
