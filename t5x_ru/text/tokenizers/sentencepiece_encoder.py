"""Encodes with SentencePiece where that gives the very ids of a `tokenizer.json`, several times as fast.

That holds for what `vocab train` makes: a unigram model that changes no character, and whose scores add up
without rounding in either library.
"""

import functools
import itertools
import operator
import os
import re
from collections.abc import Sequence

import numpy as np
import sentencepiece
from jaxtyping import Int
from sentencepiece import sentencepiece_model_pb2 as pb

from t5x_ru.text.tokenizers.added_tokens import Definition

SCORE_GRID = 256  # scores are multiples of one over this
_SPACE = "▁"
_LOSSLESS = [
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
]
_BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}
# In float32, sums of scores are exact up to 2^16, so SentencePiece gets a text in parts that stay below that.
_PART_CHARACTERS, _LEAST_SCORE = 1000, -50
_PART = re.compile(rf" .{{0,{_PART_CHARACTERS}}}(?= |\Z)", re.DOTALL)


class SentencePieceEncoder:
    @staticmethod
    def supports(definition: Definition) -> bool:
        """Tells whether the tokenizer is of that kind. Its only pre-tokenizer may be our guard."""
        model, steps = definition["model"], (definition["pre_tokenizer"] or {}).get("pretokenizers", [])
        return bool(
            model.get("type") == "Unigram"
            and model.get("byte_fallback")
            and (definition.get("normalizer") or {}).get("normalizers") == _LOSSLESS
            and len(steps) == 1
            and all(token["special"] for token in definition["added_tokens"])
            and (pieces := dict(model["vocab"])).keys() >= {_SPACE, *_BYTES}
            and len(pieces) == len(model["vocab"])
            and not any(_SPACE in piece[1:] for piece in pieces)
            and all(_LEAST_SCORE <= score <= 0 and score * SCORE_GRID % 1 == 0 for score in pieces.values())
        )

    def __init__(self, definition: Definition) -> None:
        model, kinds = definition["model"], pb.ModelProto.SentencePiece
        special = {token["content"] for token in definition["added_tokens"]}
        proto = pb.ModelProto(trainer_spec=pb.TrainerSpec(byte_fallback=True))
        proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
        for piece, score in model["vocab"]:
            kind = kinds.BYTE if piece in _BYTES else kinds.CONTROL if piece in special else kinds.NORMAL
            proto.pieces.add(piece=piece, score=score, type=kind)
        proto.pieces[model["unk_id"]].type = kinds.UNKNOWN
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._guard = re.compile(definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"])
        pieces = [piece for piece, _ in model["vocab"]]
        self._is_byte = np.array([piece in _BYTES for piece in pieces])
        # Of a character's bytes, the first counts.
        self._characters = np.array([_BYTES[one] >> 6 != 2 if one in _BYTES else len(one) for one in pieces])

    def encode(self, texts: Sequence[str]) -> list[list[int] | None]:
        """Returns each text's ids, or None if it spells a reserved token or has a very long word."""
        parts = [self._parts(text) for text in texts]
        alone = os.environ.get("TOKENIZERS_PARALLELISM") == "false"
        encoded = iter(self._processor.encode([*itertools.chain(*parts)], num_threads=1 if alone else -1))
        return [
            functools.reduce(operator.iadd, itertools.islice(encoded, len(own))) if own else None
            for own in parts
        ]

    def starts(self, ids: Int[np.ndarray, "tokens"]) -> Int[np.ndarray, "tokens"]:
        """Returns where each token starts in its text. All the bytes of a run start with the first."""
        lengths, is_byte = self._characters[ids], self._is_byte[ids]
        starts = lengths.cumsum() - lengths - 1
        starts[1:][is_byte[1:] & is_byte[:-1]] = 0
        return np.maximum.accumulate(starts.clip(0))

    def _parts(self, text: str) -> list[str]:
        parts = _PART.findall(" " + text) if text and not self._guard.search(text) else []
        return parts if sum(map(len, parts)) == len(text) + 1 else []
