"""The first stage of BertSumExtAbs (Liu and Lapata, arXiv 1908.08345): pick the greedy oracle's sentences.

The oracle chooses among the sentences that fit the row. Nothing is written, so the decoder does not run.
"""

import dataclasses
import hashlib

import numpy as np

from t5x_ru.data.objectives.interface import Capacity, Noised, Objective, PassageLayout
from t5x_ru.data.objectives.passages import Outline, Passage
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.text.oracle import oracle_indices
from t5x_ru.text.tokenizers.templates import NO_TEMPLATE, Templates

_MOST_REMEMBERED = 1 << 21  # examples, at about 200 bytes each
_chosen: dict[bytes, list[int]] = {}  # the oracle's sentences, so that later epochs need not search again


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

    def templates(self, default: Templates) -> Templates:
        return Templates(default.inputs, NO_TEMPLATE)

    def row(self, inputs: int, targets: int) -> tuple[int, int]:
        return inputs, 0

    def target_capacity(self, input_capacity: int) -> int:
        return input_capacity // 2

    def check(self, capacity: Capacity, special_tokens: SpecialTokens) -> None:
        """A model that labels sentences has a vocabulary that marks them."""

    def layout(self, outline: Outline, capacity: Capacity) -> PassageLayout:
        sizes = np.minimum(np.diff(outline.documents), capacity.inputs)
        rows = np.stack([outline.documents[:-1], outline.documents[:-1] + sizes, sizes, 0 * sizes], axis=1)
        return PassageLayout(*np.hsplit(rows[sizes > 0], 2))

    def __call__(
        self, passage: Passage, capacity: Capacity, special_tokens: SpecialTokens, random: np.random.Generator
    ) -> Noised:
        assert passage.summary is not None
        vocabulary, tokens = special_tokens.vocabulary, passage.tokens
        markers = np.flatnonzero(tokens == vocabulary.templates.inputs.before[0])
        key = hashlib.blake2b(
            b"|".join([vocabulary.fingerprint.encode(), tokens.tobytes(), passage.summary.tobytes()]),
            digest_size=16,
        ).digest()
        if (chosen := _chosen.get(key)) is None:
            sentences = [vocabulary.decode(sentence) for sentence in np.split(tokens, markers)]
            chosen = oracle_indices(sentences, vocabulary.decode(passage.summary))
            if len(_chosen) < _MOST_REMEMBERED:
                _chosen[key] = chosen
        picked = np.isin(np.arange(len(markers) + 1), chosen)
        places = np.append(-1, markers)  # the first marker is the frame's
        return Noised(tokens, tokens[:0], np.stack([places, picked], axis=1))
