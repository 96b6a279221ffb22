"""BART's objective (Lewis et al., arXiv 1910.13461): restore a passage from a noised copy."""

import bisect
import dataclasses
import itertools

import numpy as np
from jaxtyping import Int

from t5x_ru.data.objectives.interface import Capacity, Noised, Objective, PassageLayout
from t5x_ru.data.objectives.passages import Outline, Passage, cut
from t5x_ru.data.objectives.special_tokens import SpecialTokens
from t5x_ru.errors import UserError, require_number

Tokens = Int[np.ndarray, "length"]


@dataclasses.dataclass(frozen=True)
class Denoising(Objective):
    """The noises apply in the order of their fields. gin/objectives/denoising.gin explains each."""

    name = "denoising"
    needs_stems = False
    sentence_permutation: float = 1.0
    document_rotation: float = 0.0
    text_infilling: float = 0.3
    mean_span: float = 3.0
    token_masking: float = 0.0
    token_deletion: float = 0.0

    def __post_init__(self) -> None:
        shares = (
            "sentence_permutation",
            "document_rotation",
            "text_infilling",
            "token_masking",
            "token_deletion",
        )
        self._require_shares(*shares)
        require_number("Denoising.mean_span", self.mean_span, 0.1)

    def target_capacity(self, input_capacity: int) -> int:
        return input_capacity

    def check(self, capacity: Capacity, special_tokens: SpecialTokens) -> None:
        if special_tokens.mask is None and (self.text_infilling or self.token_masking):
            raise UserError("Denoising needs a mask token, and this model has none; start from another.")

    def layout(self, outline: Outline, capacity: Capacity) -> PassageLayout:
        passages = cut(outline, min(capacity), longest=min(capacity))
        spans = np.array([(bounds[0], bounds[-1]) for bounds in passages], int).reshape(-1, 2)
        return PassageLayout(spans, np.diff(spans).repeat(2, axis=1))

    def __call__(
        self, passage: Passage, capacity: Capacity, special_tokens: SpecialTokens, random: np.random.Generator
    ) -> Noised:
        tokens = passage.tokens
        if self.sentence_permutation:
            tokens = self._permute(tokens, passage.sentences(min(capacity)), random)
        if random.random() < self.document_rotation:
            tokens = np.roll(tokens, -random.choice(np.flatnonzero(special_tokens.word_starts(tokens))))
        if self.text_infilling:
            tokens = self._infill(tokens, special_tokens, random)
        if self.token_masking and special_tokens.mask is not None:
            tokens = np.where(random.random(len(tokens)) < self.token_masking, special_tokens.mask, tokens)
        if self.token_deletion:
            kept = tokens[random.random(len(tokens)) >= self.token_deletion]
            tokens = kept if len(kept) else tokens[:1]
        return Noised(tokens, passage.tokens)

    def _permute(
        self, tokens: Tokens, bounds: Int[np.ndarray, "bounds"], random: np.random.Generator
    ) -> Tokens:
        sentences = [tokens[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
        order = random.permutation(len(sentences)).tolist()
        moved = order[: _round_randomly(self.sentence_permutation * len(order), random)]
        sources = dict(zip(sorted(moved), moved, strict=True))
        return np.concatenate([sentences[sources.get(place, place)] for place in range(len(order))])

    def _infill(self, tokens: Tokens, special_tokens: SpecialTokens, random: np.random.Generator) -> Tokens:
        """Spans of whole words, with Poisson lengths, each become one mask. No two of them touch."""
        starts = [*special_tokens.word_starts(tokens).nonzero()[0].tolist(), len(tokens)]
        words = len(starts) - 1
        hidden = _round_randomly(self.text_infilling * words, random)
        if not hidden or special_tokens.mask is None:
            return tokens
        # With some twenty spans, lists are quicker than arrays.
        ends = [0]
        while ends[-1] < hidden:
            ends += itertools.accumulate(
                random.poisson(self.mean_span, hidden + 8).tolist(), initial=ends.pop()
            )
        ends = [*ends[: min(bisect.bisect_left(ends, hidden), words - hidden + 1)], hidden]
        lengths = [stop - start for start, stop in itertools.pairwise(ends)]
        random.shuffle(lengths)
        # Each span takes its own gap between the words that are kept.
        gaps = sorted(random.permutation(words - hidden + 1)[: len(lengths)].tolist())
        before = itertools.accumulate(lengths, initial=0)
        spans = [
            (starts[gap + done], starts[gap + done + length])
            for gap, done, length in zip(gaps, before, lengths, strict=False)
        ]
        # An empty span adds a token, and the input must not outgrow the passage.
        spare = sum(stop - start - 1 for start, stop in spans if stop > start)
        parts, kept, mask = list[Tokens](), 0, np.array([special_tokens.mask], tokens.dtype)
        for start, stop in spans:
            spare -= start == stop
            if stop > start or spare >= 0:
                parts += tokens[kept:start], mask
                kept = stop
        return np.concatenate([*parts, tokens[kept:]])


def _round_randomly(value: float, random: np.random.Generator) -> int:
    """Rounds up or down at random, so that short passages get their share of noise on average."""
    return int(value + random.random())
