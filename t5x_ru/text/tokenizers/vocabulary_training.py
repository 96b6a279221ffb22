"""Trains a lossless SentencePiece unigram model for Russian."""

import io
import logging
import re
import string
from collections.abc import Iterable, Iterator

import sentencepiece
from sentencepiece import sentencepiece_model_pb2 as pb

from t5x_ru.errors import UserError
from t5x_ru.text.sampling import SAMPLE_CHARACTERS, sample_texts
from t5x_ru.text.tokenizers.sentencepiece_encoder import SCORE_GRID
from t5x_ru.text.tokenizers.sentencepiece_format import SENTINEL_COUNT, sentinels
from t5x_ru.text.tokenizers.tokenizer_files import read_sentencepiece
from t5x_ru.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

MASK, SENTENCE_MASK = "<mask>", "<mask_1>"
MIN_SIZE, MAX_SIZE = 600, 1_000_000  # reserved ids, bytes and the alphabet take most of the least
RUSSIAN = "абвгдеёжзийклмнопрстуфхцчшщъыьэюя"
ALPHABET = (
    RUSSIAN + RUSSIAN.upper() + string.ascii_letters + string.digits + string.punctuation + "№«»„“”…—–₽"
)
_FRAGMENT = re.compile(r".{1,1000}(?= |$)|.{1,1000}")


def train_vocabulary(texts: Iterable[str], size: int, characters: int = SAMPLE_CHARACTERS) -> bytes:
    """Returns a SentencePiece model of `size` ids, or fewer if the text cannot fill them.

    Ids 0 to 5 are `<pad>`, `</s>`, `<unk>`, `<s>`, `<mask>` and the sentence mask; then come the 256
    bytes and the learnt pieces. The last hundred are sentinels, `<extra_id_0>` at the very end.
    """
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise UserError(
            f"--size must be from {MIN_SIZE} to {MAX_SIZE:,}, not {size}; 8000 to 32000 is usual."
        )
    fragments = sample_texts(_fragments(texts), characters)
    if not fragments:
        raise UserError("The data holds no text to learn a vocabulary from; check --data and --source-field.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(fragments),
            model_writer=model,
            vocab_size=size - SENTINEL_COUNT,
            hard_vocab_limit=False,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=3,
            control_symbols=[MASK, SENTENCE_MASK],
            byte_fallback=True,
            required_chars=ALPHABET,
            split_digits=True,
            normalization_rule_name="identity",  # the default turns № into No and 10² into 102
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,  # `_fragments` adds it where encoding will
            num_threads=8,  # fixed, because the result depends on it
            minloglevel=2,
        )
    except RuntimeError as error:
        if "smaller than required_chars" not in str(error):
            raise
        raise UserError(f"The text has too many different characters for {size} ids; raise --size.") from None

    proto = pb.ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.add_dummy_prefix = True
    for piece in proto.pieces:
        # On this grid, sums of scores are exact in float32 and float64 alike, so SentencePiece and
        # `tokenizers` see the same ties.
        piece.score = round(piece.score * SCORE_GRID) / SCORE_GRID
    for sentinel in sentinels():
        proto.pieces.add(piece=sentinel, score=0.0, type=pb.ModelProto.SentencePiece.CONTROL)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    if len(proto.pieces) < size:
        log.warning("The text is enough for only %d of the %d ids asked for.", len(proto.pieces), size)
    return proto.SerializeToString()


def character_vocabulary() -> Vocabulary:
    """Returns a vocabulary with every reserved token and no learnt piece, for where no other is given."""
    kinds = pb.ModelProto.SentencePiece
    proto = pb.ModelProto(trainer_spec=pb.TrainerSpec(byte_fallback=True, unk_id=2))
    proto.normalizer_spec.remove_extra_whitespaces = False
    for token in "<pad>", "</s>", "<unk>", "<s>", MASK, SENTENCE_MASK:
        proto.pieces.add(piece=token, type=kinds.UNKNOWN if token == "<unk>" else kinds.CONTROL)
    for piece in [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ALPHABET]:
        proto.pieces.add(piece=piece, score=-1, type=kinds.BYTE if len(piece) > 1 else kinds.NORMAL)
    return Vocabulary(read_sentencepiece(proto.SerializeToString(), "The character vocabulary"))


def _fragments(texts: Iterable[str]) -> Iterator[str]:
    """Yields lines, cut at spaces where they are long, since SentencePiece silently drops long ones."""
    for text in texts:
        yield from (fragment for fragment in _FRAGMENT.findall(" " + text) if fragment.strip())
