"""What objectives need to know of a vocabulary."""

import re

import numpy as np
from jaxtyping import Bool, Int

from t5x_ru.text.tokenizers.added_tokens import token_ids
from t5x_ru.text.tokenizers.vocabulary import Vocabulary
from t5x_ru.text.tokenizers.vocabulary_training import SENTENCE_MASK

# White space as SentencePiece, its byte fallback and byte-level BPE spell it.
_SPACE = re.compile(r"[▁ĠĊĉ\s]|<0x(0A|09|20)>")


class SpecialTokens:
    """The vocabulary's sentinels, masks and word starts. Only ids below `rows` have an embedding."""

    def __init__(self, vocabulary: Vocabulary, rows: int) -> None:
        self.vocabulary = vocabulary
        rows = min(rows, vocabulary.spec.embedding_rows or rows)
        ids = {piece: index for piece, index in token_ids(vocabulary.spec.definition).items() if index < rows}
        sentinels: list[int] = []
        while spelt := ids.keys() & {f"{start}<extra_id_{len(sentinels)}>" for start in ("", "▁")}:
            sentinels.append(ids[min(spelt)])
        self.sentinels = np.array(sentinels, np.int32)
        # A T5 has no masks, so its first sentinels stand in.
        masks = [ids[piece] for piece in [vocabulary.roles.get("mask_token")] if piece in ids] + sentinels[:2]
        self.mask = masks[0] if masks else None
        self.sentence_mask = ids.get(SENTENCE_MASK, masks[min(1, len(masks) - 1)] if masks else None)

        size = max(rows, vocabulary.size)
        self._opens_word, self._is_space, is_mark = np.zeros((3, size), bool)
        for piece, index in ids.items():
            self._opens_word[index] = _SPACE.match(piece) is not None
            self._is_space[index] = self._opens_word[index] and not _SPACE.sub("", piece)
        is_mark[[*sentinels, *masks, *([] if self.sentence_mask is None else [self.sentence_mask])]] = True
        special = [token["id"] for token in vocabulary.spec.definition["added_tokens"]]
        self.ordinary = np.setdiff1d(list(ids.values()), [*special, *sentinels]).astype(np.int32)
        stand_in = vocabulary.pad_id if vocabulary.unk_id is None else vocabulary.unk_id
        self._disarmed = np.where(is_mark, stand_in, np.arange(size)).astype(np.int32)

    def disarm(self, tokens: Int[np.ndarray, "length"]) -> Int[np.ndarray, "length"]:
        """Replaces sentinels that a vocabulary holds as ordinary pieces. Text must not pass for noise."""
        return self._disarmed.take(tokens)

    def word_starts(self, tokens: Int[np.ndarray, "length"]) -> Bool[np.ndarray, "length"]:
        """A word takes the white space before it."""
        starts = self._opens_word.take(tokens)
        starts[1:] &= ~self._is_space.take(tokens[:-1])
        starts[0] = True
        return starts
