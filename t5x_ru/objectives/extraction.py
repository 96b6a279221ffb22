"""The first stage of BertSumExtAbs (Liu and Lapata, arXiv 1908.08345): pick the greedy oracle's sentences.

The oracle chooses among the sentences that fit the row. Nothing is written, so the decoder does not run.
"""

import dataclasses

import numpy as np

from t5x_ru.evaluation.baselines import oracle_indices
from t5x_ru.objectives.interface import Layout, Noised, Objective, Room
from t5x_ru.objectives.marks import Marks
from t5x_ru.objectives.passages import Outline, Passage
from t5x_ru.text.framing import NO_FRAME, Framing


@dataclasses.dataclass(frozen=True)
class Extraction(Objective):
    name = "extraction"
    labels = "sentences"
    needs_summaries = True

    @property
    def needs_sentences(self) -> bool:
        return False  # the tokens mark them

    @property
    def label_share(self) -> float:
        return 0.5  # a marker at every other place

    def frames(self, usual: Framing) -> Framing:
        return Framing(usual.inputs, NO_FRAME)

    def row(self, inputs: int, targets: int) -> tuple[int, int]:
        return inputs, 0

    def target_room(self, input_room: int) -> int:
        return input_room // 2

    def check(self, room: Room, marks: Marks) -> None:
        """A model that labels sentences has a vocabulary that marks them."""

    def layout(self, outline: Outline, room: Room) -> Layout:
        sizes = np.minimum(np.diff(outline.documents), room.inputs)
        rows = np.stack([outline.documents[:-1], outline.documents[:-1] + sizes, sizes, 0 * sizes], axis=1)
        return Layout(*np.hsplit(rows[sizes > 0], 2))

    def __call__(self, passage: Passage, room: Room, marks: Marks, random: np.random.Generator) -> Noised:
        assert passage.summary is not None
        vocabulary, tokens = marks.vocabulary, passage.tokens
        markers = np.flatnonzero(tokens == vocabulary.framing.inputs.before[0])
        sentences = [vocabulary.decode(sentence) for sentence in np.split(tokens, markers)]
        picked = np.isin(
            np.arange(len(sentences)), oracle_indices(sentences, vocabulary.decode(passage.summary))
        )
        places = np.append(-1, markers)  # the first marker is the frame's
        return Noised(tokens, tokens[:0], np.stack([places, picked], axis=1))
