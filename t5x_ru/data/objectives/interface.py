"""What an objective is given, and what it gives back. Lengths here leave out the model's own frame."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int

from t5x_ru.data.objectives.passages import Outline, Passage
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.errors import UserError, require_number
from t5x_ru.text.tokenizers.templates import Templates


class Capacity(NamedTuple):
    inputs: int
    targets: int


class PassageLayout(NamedTuple):
    """This is the passages of a block of documents, known without reading their tokens."""

    spans: Int[np.ndarray, "passages 2"]  # first token and end
    sizes: Int[np.ndarray, "passages 2"]  # the most tokens that noise can make of inputs and of targets


class Noised(NamedTuple):
    inputs: Int[np.ndarray, "input"]
    targets: Int[np.ndarray, "target"]
    masked: Int[np.ndarray, "masks 2"] | None = None  # places in the inputs, with the label to predict there


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    name: ClassVar[str]
    labels: ClassVar[str] = "tokens"  # what the encoder guesses, if anything; or "sentences"
    needs_summaries: ClassVar[bool] = False
    needs_stems: ClassVar[bool] = True  # of its sentences, if it needs those
    reads_inputs: ClassVar[bool] = True  # else they only start the targets, and need no room
    fills_rows: ClassVar[bool] = False  # every example takes a whole row, so none is ever packed

    @property
    def needs_sentences(self) -> bool:
        return True

    @property
    def label_share(self) -> float:
        """Returns the most of its inputs at which the encoder predicts a label."""
        return 0.0

    def templates(self, default: Templates) -> Templates:
        """Returns what goes around its inputs and its targets."""
        return default

    def row(self, inputs: int, targets: int) -> tuple[int, int]:
        """Returns the row that it fills, when asked for this one."""
        return inputs, targets

    @abc.abstractmethod
    def target_capacity(self, input_capacity: int) -> int:
        """Returns the target length that suits an input length."""

    @abc.abstractmethod
    def check(self, capacity: Capacity, special_tokens: SpecialTokens) -> None:
        """Refuses lengths or a vocabulary that cannot serve."""

    @abc.abstractmethod
    def layout(self, outline: Outline, capacity: Capacity) -> PassageLayout: ...

    @abc.abstractmethod
    def __call__(
        self, passage: Passage, capacity: Capacity, special_tokens: SpecialTokens, random: np.random.Generator
    ) -> Noised: ...

    def _require_shares(self, *names: str) -> None:
        for name in names:
            require_number(f"{type(self).__name__}.{name}", value := getattr(self, name))
            if value > 1:
                raise UserError(f"{type(self).__name__}.{name} is a share, so at most 1, not {value}.")
