"""Text to ids and back, one way for the cache, for inference and for the exported model.

Whatever file a vocabulary comes from, it runs as a `tokenizer.json`, and that very definition is
what a run stores and an export hands to transformers. The three cannot disagree.
"""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from t5x_ru.errors import UserError
from t5x_ru.io.buckets import local_copy, locate
from t5x_ru.io.storage import write_file, write_json
from t5x_ru.text.tokenizers.added_tokens import Definition
from t5x_ru.text.tokenizers.sentencepiece_encoder import SentencePieceEncoder
from t5x_ru.text.tokenizers.templates import Template, Templates, Tokens
from t5x_ru.text.tokenizers.text_layout import TextLayout, mark_sentences
from t5x_ru.text.tokenizers.tokenizer_files import (
    DEFINITION_FILE,
    OWN_SETTINGS,
    SENTINEL,
    SETTINGS_FILE,
    TokenizerSpec,
    read_file,
    read_folder,
)
from t5x_ru.text.tokenizers.word_vocabulary import EXTENSION, Extension

log = logging.getLogger(__name__)

_UNKNOWN_SHARE = 0.02
_BULK_CHARACTERS = 100_000  # in a call; fewer do not repay setting up SentencePiece
# What `clean_up_tokenization_spaces` does to decoded text in transformers, in this order.
_TIDYING = [(" " + mark, mark) for mark in ".?!,"] + [(" ' ", "'")]
_TIDYING += [(" " + ending, ending) for ending in ("n't", "'m", "'s", "'ve", "'re")]


class Vocabulary:
    """This is a tokenizer under which text stays text: spelling `</s>` or a sentinel never yields that
    token.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self._special = {
            token["content"]: token["id"] for token in spec.definition["added_tokens"] if token["special"]
        }
        self.roles = {role: token for role, token in spec.roles.items() if token in self._special}
        end, languages = spec.roles["eos_token"], spec.languages
        self._template, target = (
            [languages.template(code, end) for code in languages.codes] if languages else [spec.template] * 2
        )
        if spec.text_layout.marks_sentences:
            self._template, target = ([spec.roles["bos_token"]], [end]), ([], [end])
        elif spec.text_layout.separator is not None:
            self._template = target = [], []
        for token in end, spec.roles["pad_token"], *itertools.chain(*self._template, *target):
            if token not in self._special:
                raise UserError(f"The vocabulary has no special token {token}; use `t5x-ru vocab train`.")
        self.eos_id: int = self._special[end]
        self.pad_id: int = self._special[spec.roles["pad_token"]]
        self.unk_id: int | None = self._special.get(spec.roles["unk_token"])
        self._definition = spec.definition | {
            "truncation": None,
            "padding": None,
            "pre_tokenizer": _guarded_pre_tokenizer(spec.definition, self._special),
            "post_processor": None,
        }
        try:
            self._tokenizer = Tokenizer.from_str(json.dumps(self._definition, ensure_ascii=False))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"The tokenizer cannot be read ({error}); restore its files.") from None
        self._tokenizer.encode_special_tokens = True
        self.extension = Extension(self._tokenizer) if EXTENSION[0] in self._special else None

        inputs, self._summary_lead = self._frame(*self._template), ""
        if (separator := spec.text_layout.separator) is not None:
            # Encoded after some text, since a tokenizer may spell the start of one otherwise.
            inputs = Template((), tuple(self.encode_prefix("1" + separator)[len(self.encode("1")) :]))
            adds_space = " " in self.decode(self.encode("1") * 2)
            self._summary_lead = " " * (spec.text_layout.space_before_summary and not adds_space)
        # A summary must end, even if the tokenizer does not end its texts.
        self.templates = Templates(inputs, self._frame(target[0], target[1] or [end]))

    def __reduce__(self) -> tuple:
        """A pickled tokenizer would forget that text must not spell special tokens."""
        return Vocabulary, (self.spec,)

    def __copy__(self) -> "Vocabulary":
        vars(other := object.__new__(Vocabulary)).update(vars(self))
        return other

    @classmethod
    def load(cls, path: str | Path) -> "Vocabulary":
        """Opens a SentencePiece model, a word vocabulary, or a folder of Hugging Face tokenizer files."""
        path = locate(path)
        if not path.exists():
            raise UserError(f"The vocabulary {path} does not exist; make one with `t5x-ru vocab train`.")
        if path.is_dir() or path.name == DEFINITION_FILE:
            with local_copy(path if path.is_dir() else path.parent) as folder:
                return cls(read_folder(folder))
        return cls(read_file(path.read_bytes(), str(path)))

    def with_languages(self, source: str | None, target: str | None) -> "Vocabulary":
        """Returns the same with these mBART language codes. None leaves one as it is."""
        old = self.spec.languages
        if old is None:
            raise UserError("This model has no language codes; src_lang and tgt_lang are for mBART.")
        new = dataclasses.replace(old, source=source or old.source, target=target or old.target)
        return self if new == old else Vocabulary(dataclasses.replace(self.spec, languages=new))

    def with_text_layout(self, text_layout: TextLayout) -> "Vocabulary":
        same = text_layout == self.spec.text_layout
        return self if same else Vocabulary(dataclasses.replace(self.spec, text_layout=text_layout))

    def with_separator(self, separator: str) -> "Vocabulary":
        if self.spec.text_layout.separator is None:
            raise UserError("This model reads its text apart from its summary; a separator is for a GPT.")
        if not isinstance(separator, str):
            raise UserError(f"separator must be a string, not {separator!r}.")
        return self.with_text_layout(TextLayout(separator))

    def for_embedding(self, rows: int, model: str) -> "Vocabulary":
        """Returns the same vocabulary, which refuses any id past the `rows` of a model's embedding."""
        if self.rows_needed > rows:
            raise UserError(
                f"{model}: the tokenizer has {self.rows_needed} ids and the model only {rows}; use the "
                "tokenizer files that it was trained with."
            )
        other = copy.copy(self)
        other.spec = dataclasses.replace(self.spec, embedding_rows=rows)
        return other

    def require_rows(self, ids: Tokens, source: str) -> None:
        """Refuses ids without an embedding row. Some models have none for their last special tokens."""
        rows = self.spec.embedding_rows
        if rows is not None and len(ids) and (last := int(np.max(ids))) >= rows:
            raise UserError(
                f"{source} has the token {self.token_at(last) or last}, and the model's embedding of {rows} "
                "rows has none for it; leave that token out."
            )

    def as_stored_in(self, stored: "Vocabulary") -> "Vocabulary":
        """Returns this vocabulary as release 0.1 read its files, if a run or a cache has `stored` that."""
        if self.spec.former_definition is None or self.fingerprint == stored.fingerprint:
            return self
        former = Vocabulary(
            dataclasses.replace(
                self.spec, definition=self.spec.former_definition, line_break=None, former_definition=None
            )
        )
        return former if former.fingerprint == stored.fingerprint else self

    def save(self, folder: Path, max_length: int | None = None, prefix: str = "") -> None:
        """Writes files that `load` and transformers' `AutoTokenizer` both open."""
        definition = self._definition | {"post_processor": _post_processor(*self._template, self._special)}
        write_file(folder / DEFINITION_FILE, json.dumps(definition, ensure_ascii=False))
        for name, content in self.spec.sentencepiece.items():
            write_file(folder / name, content)
        settings: dict[str, Any] = {
            "tokenizer_class": self.transformers_class,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": self.spec.tidy_spaces,
            "split_special_tokens": len(self._split_prefix(prefix)) == 1,
            **{role: token for role, token in self.roles.items() if role.endswith("_token")},
        }
        if self.spec.text_layout != TextLayout():
            settings[OWN_SETTINGS] = dataclasses.asdict(self.spec.text_layout)
        if self.spec.line_break:
            settings.setdefault(OWN_SETTINGS, {})["line_break"] = self.spec.line_break
        if languages := self.spec.languages:
            settings |= {"src_lang": languages.source, "tgt_lang": languages.target}
        write_json(
            folder / SETTINGS_FILE, settings | ({"model_max_length": max_length} if max_length else {})
        )

    @property
    def transformers_class(self) -> str:
        """Names the generic tokenizer class, which runs the file as it is.

        T5Tokenizer would drop byte fallback and line breaks. But only mBART's classes switch languages.
        """
        return self.spec.languages.tokenizer_class if self.spec.languages else "PreTrainedTokenizerFast"

    @property
    def reads_in_context(self) -> bool:
        """Tells whether documents or summaries get other ids than `encode` gives."""
        return bool(self.extension or self.spec.text_layout.marks_sentences or self._summary_lead)

    @property
    def is_bytes(self) -> bool:
        """Tells whether every token is one byte, as in ByT5."""
        return self.spec.definition["model"].get("merges") == []

    @functools.cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def rows_needed(self) -> int:
        """Returns the embedding rows that text can reach. Some models have none for their last sentinels."""
        reachable = set(self._tokenizer.get_vocab().values()) - set(self._special.values())
        if self.unk_id is not None and self.unk_id < self._tokenizer.get_vocab_size(with_added_tokens=False):
            reachable.add(self.unk_id)
        return (
            max(*reachable, self.pad_id, *itertools.chain(*self.templates.inputs, *self.templates.targets))
            + 1
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a digest that is the same for vocabularies that give the same ids, however they frame or
        decode them.
        """
        parts = [
            self._definition.get(key) for key in ("normalizer", "pre_tokenizer", "model", "added_tokens")
        ]
        parts += ["marked sentences"] * self.spec.text_layout.marks_sentences + [*self._summary_lead]
        parts += ["line breaks in summaries"] * bool(self.spec.line_break)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def token_at(self, index: int) -> str | None:
        return self._tokenizer.id_to_token(index)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, without a frame."""
        return self._tokenizer.encode(text).ids

    def encode_each(self, texts: Iterable[str], prefix: str = "") -> Iterator[list[int]]:
        """Streams what `encode` gives, on all cores. `prefix` may name special tokens, like `<LM>`."""
        *parts, rest = self._split_prefix(prefix)
        head = [
            index
            for n, part in enumerate(parts)
            for index in ([self._prefix_tokens[part]] if n % 2 else self.encode(part))
        ]
        self.require_rows(head, f"The prefix or separator {prefix!r}")
        texts = iter(texts)
        while chunk := [rest + text for text in itertools.islice(texts, 256)]:
            found, others = self._in_bulk(chunk)
            encoded = (one.ids for one in self._tokenizer.encode_batch_fast(others))
            yield from (head + (ids or next(encoded)) for ids in found)

    def _in_bulk(self, texts: list[str]) -> tuple[Sequence[list[int] | None], list[str]]:
        """Returns the ids that SentencePiece can give sooner, and the other texts."""
        if sum(map(len, texts)) < _BULK_CHARACTERS or not self._sentencepiece:
            return [None] * len(texts), texts
        found = self._sentencepiece.encode(texts)
        return found, [text for text, ids in zip(texts, found, strict=True) if not ids]

    @functools.cached_property
    def _sentencepiece(self) -> SentencePieceEncoder | None:
        return (
            SentencePieceEncoder(self._definition)
            if SentencePieceEncoder.supports(self._definition)
            else None
        )

    def encode_documents(self, texts: Iterable[str], prefix: str = "") -> Iterator[list[int]]:
        """Streams what `encode_each` gives, with any marks between sentences, and ids for unknown words."""
        if not (self.extension or self.spec.text_layout.marks_sentences):
            yield from self.encode_each(texts, prefix)
            return
        head, texts = self.encode_prefix(prefix), iter(texts)
        while chunk := list(itertools.islice(texts, 256)):
            yield from (head + ids for ids, _ in self.locate_each(chunk))

    def encode_prefix(self, prefix: str) -> list[int]:
        return next(self.encode_each([""], prefix))

    def encode_summaries(self, summaries: list[str], documents: list[str]) -> list[list[int]]:
        """Encodes summaries as a model writes them for these documents."""
        if line_break := self.spec.line_break:
            summaries = [re.sub(r"\r?\n", line_break, summary) for summary in summaries]
        if not self.extension:
            return list(self.encode_each(self._summary_lead * bool(one) + one for one in summaries))
        return [
            self.extension.encode(summary, self._tokenizer.encode(summary), self.extension.words_of(document))
            for summary, document in zip(summaries, documents, strict=True)
        ]

    def locate_each(self, texts: list[str]) -> list[tuple[list[int], list[int]]]:
        """Returns the ids of each document, and the place in it at which each token starts."""
        found, template = [], self.templates.inputs
        in_bulk, others = self._in_bulk(texts)
        encodings = iter(self._tokenizer.encode_batch(others))
        for text, ids in zip(texts, in_bulk, strict=True):
            if ids and self._sentencepiece:
                starts = self._sentencepiece.starts(np.array(ids)).tolist()
            else:
                encoding = next(encodings)
                ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
                if self.extension:
                    ids = self.extension.encode(text, encoding, self.extension.words_of(text, encoding))
            if self.spec.text_layout.marks_sentences:
                ids, starts = mark_sentences(text, ids, starts, template.after + template.before)
            found.append((ids, starts))
        return found

    def warn_of_unknown(self, sequences: Iterable[Tokens], kind: str) -> None:
        """Says if the model cannot spell the text, as English T5 cannot spell Russian."""
        tokens = np.concatenate([np.zeros(0, int), *sequences])
        if len(tokens) and not self.extension and (share := np.mean(tokens == self.unk_id)) > _UNKNOWN_SHARE:
            log.warning(
                "Warning: %.0f%% of the tokens of the %s are unknown to this model, which can neither read "
                "nor write them. Use a model made for their language.",
                *(100 * share, kind),
            )

    def decode(self, ids: Iterable[int], document: str | None = None) -> str:
        """Returns the text of `ids`, without special tokens. Copied words are found in the `document`."""
        if self.extension:
            return self.extension.decode(map(int, ids), document)
        # Runs of release 0.1 store mT5's sentinels as ordinary pieces.
        shown = [index for index in map(int, ids) if not SENTINEL.fullmatch(self.token_at(index) or "")]
        text = self._tokenizer.decode(shown, skip_special_tokens=True)
        for spaced, tight in _TIDYING if self.spec.tidy_spaces else ():
            text = text.replace(spaced, tight)
        return text if self.spec.text_layout.separator is None else text.strip()

    def _frame(self, before: list[str], after: list[str]) -> Template:
        return Template(*(tuple(self._special[token] for token in side) for side in (before, after)))

    @functools.cached_property
    def _prefix_tokens(self) -> dict[str, int]:
        """Returns the special tokens' ids, by each spelling that a prefix may use. mT5's sentinels begin
        with ▁.
        """
        marked = {
            token[1:]: index for token, index in self._special.items() if token.startswith("▁<extra_id_")
        }
        return self._special | marked

    def _split_prefix(self, prefix: str) -> list[str]:
        """Returns text and special tokens in turn, with text first and last."""
        found = sorted((token for token in self._prefix_tokens if token in prefix), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", prefix) if found else [prefix]


def _guarded_pre_tokenizer(definition: Definition, special: Iterable[str]) -> dict[str, Any] | None:
    """Adds a word boundary inside any spelling of a reserved piece.

    Unlike SentencePiece, the Unigram model of `tokenizers` matches control and byte pieces in plain
    text, which would turn the characters `</s>` into an end token and `<0x41>` into "A".
    """
    existing = definition.get("pre_tokenizer")
    if "merges" in definition["model"]:
        return existing
    tails = {"<": ["0x[0-9A-F]{2}>"]}
    for token in sorted(special):
        tails.setdefault(token[0], []).append(re.escape(token[1:]))
    pattern = "|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in tails.items())
    guard = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    steps = existing.get("pretokenizers", [existing]) if existing else []
    return {"type": "Sequence", "pretokenizers": steps if guard in steps else [*steps, guard]}


def _post_processor(before: list[str], after: list[str], ids: dict[str, int]) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    opening, closing = (
        [{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after)
    )
    return {
        "type": "TemplateProcessing",
        "single": [*opening, first, *closing],
        "pair": [*opening, first, *closing, second, *closing],
        "special_tokens": {
            token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in before + after
        },
    }
