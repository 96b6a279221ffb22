"""A vocabulary of whole words, extended for each document by its unknown ones (See et al., arXiv 1704.04368).

Punctuation carries the spaces around it, and two words always had one between them. So a word is the same
token wherever it stands, and text comes back as it was, but for runs of white space.
"""

import collections
import logging
import re
from collections.abc import Iterable, Iterator

from tokenizers import AddedToken, Encoding, Regex, Tokenizer, models, normalizers, pre_tokenizers

from t5x_ru.errors import UserError
from t5x_ru.text.sampling import SAMPLE_CHARACTERS, sample_texts

log = logging.getLogger(__name__)

UNKNOWN = "<unk>"
EXTENSION = [f"<word_{number}>" for number in range(400)]  # as many as the paper's texts have tokens
_SPECIAL = ["<pad>", "</s>", UNKNOWN, "<s>"]
_LEAST_TEXTS = 3  # so more than one article and its summary: training must meet unknown words too
_MIN_SIZE, _MAX_SIZE = 10, 1_000_000


def train_words(texts: Iterable[str], size: int, characters: int = SAMPLE_CHARACTERS) -> bytes:
    """Returns a `tokenizer.json` of at most `size` ids, the commonest words, and then those of the
    extension.
    """
    if not _MIN_SIZE <= size <= _MAX_SIZE:
        raise UserError(f"--size must be from {_MIN_SIZE} to {_MAX_SIZE:,}, not {size}; the paper has 50000.")
    spaces = normalizers.Sequence(
        [normalizers.Replace(Regex(r"[^\S\n]+"), " "), normalizers.Replace(Regex(r" ?\n\s*"), "\n")]
    )
    splitter = pre_tokenizers.Split(Regex(r"\w+(?:-\w+)*| ?[^\w\s] ?|\n"), "removed", invert=True)
    uses, spread = collections.Counter[str](), collections.Counter[str]()
    for text in sample_texts(texts, characters):
        uses.update(words := [word for word, _ in splitter.pre_tokenize_str(spaces.normalize_str(text))])
        spread.update(set(words))
    common = [word for word, _ in uses.most_common() if spread[word] >= _LEAST_TEXTS]
    if not common:
        raise UserError(f"No word is in {_LEAST_TEXTS} texts of the data; check --data and --source-field.")
    kept = [*_SPECIAL, *common][:size]
    if len(kept) < size:
        log.warning("The text is enough for only %d of the %d ids asked for.", len(kept), size)
    share = sum(uses[word] for word in kept) / uses.total()
    log.info(
        "Its words make up %.1f%% of the text; %d more ids number the others.", 100 * share, len(EXTENSION)
    )
    ids = {word: index for index, word in enumerate(kept + EXTENSION)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=UNKNOWN))
    tokenizer.normalizer, tokenizer.pre_tokenizer = spaces, splitter
    tokenizer.add_special_tokens(
        [AddedToken(one, normalized=False, special=True) for one in _SPECIAL + EXTENSION]
    )
    return tokenizer.to_str().encode()


class Extension:
    """A document's unknown words take the ids in their order of appearance. Any further ones stay unknown."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, first = tokenizer, tokenizer.get_vocab()[EXTENSION[0]]
        self._unknown, self.ids = tokenizer.token_to_id(UNKNOWN), range(first, first + len(EXTENSION))
        self._split = tokenizer.pre_tokenizer.pre_tokenize_str

    def words_of(self, document: str, encoding: Encoding | None = None) -> dict[str, int]:
        read = self._read(document, encoding or self._tokenizer.encode(document))
        return dict(zip(dict.fromkeys(word for _, word in read if word), self.ids, strict=False))

    def encode(self, text: str, encoding: Encoding, words: dict[str, int]) -> list[int]:
        return [words.get(word, token) for token, word in self._read(text, encoding)]

    def decode(self, ids: Iterable[int], document: str | None) -> str:
        """Returns the text of ids. Without its document, a word of the extension is spelt by its number."""
        own = None if document is None else {index: word for word, index in self.words_of(document).items()}
        text, after_word = [], False
        for index in ids:
            piece = self._tokenizer.id_to_token(index)
            if index in self.ids:
                piece = f"⟦word{index - self.ids.start}⟧" if own is None else own.get(index, UNKNOWN)
            if piece and (piece == UNKNOWN or piece not in _SPECIAL):
                is_word = len(piece.strip(" ")) > 1 or len(self._split(f"a{piece}")) == 1
                text.append(" " * (is_word and after_word) + piece)
                after_word = is_word
        return "".join(text).strip()

    def _read(self, text: str, encoding: Encoding) -> Iterator[tuple[int, str]]:
        """Returns each token, with its spelling if it is unknown."""
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            yield token, re.sub(r"\s+", " ", text[start:stop]) if token == self._unknown else ""
