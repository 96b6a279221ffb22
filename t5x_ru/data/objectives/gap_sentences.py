"""PEGASUS's objective (Zhang et al., arXiv 1912.08777): write the passage's missing, important sentences."""

import bisect
import dataclasses
import itertools

import numpy as np
from jaxtyping import Int

from t5x_ru.data.objectives import importance
from t5x_ru.data.objectives.interface import Capacity, Noised, Objective, PassageLayout
from t5x_ru.data.objectives.passages import Outline, Passage, cut
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.errors import UserError, require_choice, require_number

_BY_ROUGE = {"ind": importance.independently, "seq": importance.sequentially}
SELECTIONS = ("random", "lead", *(f"{search}_{count}" for search in _BY_ROUGE for count in ("orig", "uniq")))


@dataclasses.dataclass(frozen=True)
class GapSentences(Objective):
    """This is PEGASUS's objective. gin/objectives/gap_sentences.gin explains the fields."""

    name = "gap_sentences"
    selection: str = "ind_orig"
    ratio: float | tuple[float, float] = (0.15, 0.45)
    score_noise: float = 0.2
    left_in_place: float = 0.1
    masked_lm: float = 0.0

    def __post_init__(self) -> None:
        require_choice("GapSentences.selection", self.selection, SELECTIONS)
        self._require_shares("score_noise", "left_in_place", "masked_lm")
        for ratio in self._ratios:
            require_number("GapSentences.ratio", ratio, below=1)
        if len(self._ratios) != 2 or self._ratios[0] > self._ratios[1]:
            raise UserError(
                f"GapSentences.ratio must be a share or a range like (0.15, 0.45), not {self.ratio}."
            )

    @property
    def label_share(self) -> float:
        return self.masked_lm

    def target_capacity(self, input_capacity: int) -> int:
        return input_capacity // 2

    def check(self, capacity: Capacity, special_tokens: SpecialTokens) -> None:
        if special_tokens.sentence_mask is None or (self.masked_lm and special_tokens.mask is None):
            raise UserError("Gap sentences need a mask token, and this model has none; start from another.")

    def layout(self, outline: Outline, capacity: Capacity) -> PassageLayout:
        rows = []
        for bounds in cut(outline, capacity.inputs, _longest(capacity), least=2):
            lengths = sorted(stop - start for start, stop in itertools.pairwise(bounds))
            most = sum(lengths[-_gaps(self._ratios[1], len(lengths)) :])
            rows.append((bounds[0], bounds[-1], bounds[-1] - bounds[0], min(most, capacity.targets)))
        return PassageLayout(*np.hsplit(np.array(rows, int).reshape(-1, 4), 2))

    def __call__(
        self, passage: Passage, capacity: Capacity, special_tokens: SpecialTokens, random: np.random.Generator
    ) -> Noised:
        bounds = passage.sentences(_longest(capacity))
        sentences = [passage.tokens[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
        ranked = self.select(passage, bounds, random)
        # If the target has no room for them all, the least important stay in the text: none is cut short.
        totals = [*itertools.accumulate(len(sentences[index]) for index in ranked)]
        chosen = sorted(ranked[: bisect.bisect_right(totals, capacity.targets)])
        gaps = {index for index in chosen if random.random() >= self.left_in_place}
        parts = [
            np.array([special_tokens.sentence_mask]) if n in gaps else tokens
            for n, tokens in enumerate(sentences)
        ]
        inputs, targets = np.concatenate(parts), np.concatenate([sentences[index] for index in chosen])
        if not self.masked_lm:
            return Noised(inputs, targets)
        others = np.repeat(
            [index not in chosen for index in range(len(parts))], [len(part) for part in parts]
        )
        return Noised(
            inputs, targets, self._mask_tokens(inputs, np.flatnonzero(others), special_tokens, random)
        )

    def select(
        self, passage: Passage, bounds: Int[np.ndarray, "bounds"], random: np.random.Generator
    ) -> list[int]:
        """Returns the sentences to take out, the most important first."""
        count = len(bounds) - 1
        least, most = self._ratios
        wanted = _gaps(random.uniform(least, most), count)
        if self.selection == "lead":
            return list(range(wanted))
        if self.selection == "random":
            return random.permutation(count)[:wanted].tolist()
        search, form = self.selection.split("_")
        counts = importance.count_stems(passage.stems, passage.stems_at(bounds))
        noise = 1 + self.score_noise * random.uniform(-1, 1, count)
        return _BY_ROUGE[search](counts, wanted, form == "uniq", noise)

    def _mask_tokens(
        self,
        inputs: Int[np.ndarray, "length"],
        places: Int[np.ndarray, "places"],
        special_tokens: SpecialTokens,
        random: np.random.Generator,
    ) -> Int[np.ndarray, "masks 2"]:
        """Masks tokens in place as BERT does: of those to predict, 80% are masked, 10% replaced and 10%
        left.
        """
        places = np.sort(random.permutation(places)[: int(self.masked_lm * len(places))])
        masked, fate = np.stack([places, inputs[places]], axis=1), random.random(len(places))
        inputs[places[fate < 0.8]] = special_tokens.mask
        inputs[places[fate >= 0.9]] = random.choice(special_tokens.ordinary, np.count_nonzero(fate >= 0.9))
        return masked

    @property
    def _ratios(self) -> tuple[float, ...]:
        return tuple(self.ratio) if isinstance(self.ratio, tuple | list) else (self.ratio, self.ratio)


def _gaps(ratio: float, sentences: int) -> int:
    return max(1, int(ratio * sentences + 1e-9))  # 0.29 * 100 falls just short of 29


def _longest(capacity: Capacity) -> int:
    """Returns the longest sentence allowed, so that any one fits the target and any two the input."""
    return max(min(capacity.targets, capacity.inputs // 2), 1)
