"""Text to ids and back, one way for the cache, for inference and for the exported model.

Whatever file a vocabulary comes from, it runs as a `tokenizer.json`, and that very definition is
what a run stores and an export hands to transformers. The three cannot disagree.
"""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from t5x_ru.errors import UserError
from t5x_ru.storage import read_json, write_file, write_json
from t5x_ru.text import sentencepiece_format

_DEFINITION, _SETTINGS, _SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "spiece.model"
_ROLES_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
FILES = (_DEFINITION, _SETTINGS, _SENTENCEPIECE, _ROLES_FILE, _ADDED_FILE)

_T5_ROLES = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
# What `clean_up_tokenization_spaces` does to decoded text in transformers, in this order.
_TIDYING = [(" " + mark, mark) for mark in ".?!,"] + [(" ' ", "'")]
_TIDYING += [(" " + ending, ending) for ending in ("n't", "'m", "'s", "'ve", "'re")]


class Vocabulary:
    """A tokenizer under which text stays text: spelling `</s>` or a sentinel never yields that token."""

    def __init__(
        self,
        definition: dict[str, Any],
        roles: dict[str, str],
        *,
        tidy_spaces: bool = False,
        sentencepiece: bytes | None = None,
        max_length: int | None = None,
    ) -> None:
        special = {token["content"]: token["id"] for token in definition["added_tokens"] if token["special"]}
        for role in ("eos_token", "pad_token"):
            if roles.get(role) not in special:
                raise UserError(f"The vocabulary has no {role} {roles.get(role)}; use `t5x-ru vocab train`.")
        self.eos_id: int = special[roles["eos_token"]]
        self.pad_id: int = special[roles["pad_token"]]
        self.unk_id: int | None = special.get(roles.get("unk_token"))
        self.max_length = max_length  # of an input, if the tokenizer's files state one
        self._roles = {role: token for role, token in roles.items() if token in special}
        self._special_ids = set(special.values())
        self._tidy_spaces = tidy_spaces
        self._sentencepiece = sentencepiece
        definition = definition | {
            "truncation": None,
            "padding": None,
            "pre_tokenizer": _guarded_pre_tokenizer(definition, special),
            "post_processor": _end_token_template(roles["eos_token"], self.eos_id),
        }
        self._definition = json.dumps(definition, ensure_ascii=False)
        self._tokenizer = Tokenizer.from_str(self._definition)
        self._tokenizer.encode_special_tokens = True

    @classmethod
    def load(cls, path: str | Path) -> "Vocabulary":
        """Opens a SentencePiece model, or a folder of Hugging Face tokenizer files."""
        path = Path(path).expanduser()
        if path.name == _DEFINITION and path.is_file():
            return cls._from_folder(path.parent)
        if path.is_dir():
            return cls._from_folder(path)
        if not path.is_file():
            raise UserError(f"The vocabulary {path} does not exist; make one with `t5x-ru vocab train`.")
        content = path.read_bytes()
        return cls(*sentencepiece_format.convert(content, str(path)), sentencepiece=content)

    @classmethod
    def _from_folder(cls, folder: Path) -> "Vocabulary":
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).is_file() else {}

        settings = optional(_ROLES_FILE) | optional(_SETTINGS)
        pieces = (folder / _SENTENCEPIECE).read_bytes() if (folder / _SENTENCEPIECE).is_file() else None
        if (folder / _DEFINITION).is_file():
            definition, roles = read_json(folder / _DEFINITION), _T5_ROLES
            if not {"model", "added_tokens"} <= definition.keys():
                raise UserError(f"{folder / _DEFINITION} is not a tokenizer; restore it from a good copy.")
            if str(settings.get("tokenizer_class")).startswith("T5Tokenizer"):
                definition = _split_at_white_space(definition)
        elif pieces is not None:
            extra_ids = settings.get("extra_ids", sentencepiece_format.SENTINEL_COUNT)
            definition, roles = sentencepiece_format.convert(pieces, str(folder / _SENTENCEPIECE), extra_ids)
            definition = _with_added_tokens(definition, settings, optional(_ADDED_FILE), folder)
        else:
            raise UserError(
                f"{folder} has neither {_DEFINITION} nor {_SENTENCEPIECE}; add the tokenizer files."
            )
        named = {role: settings.get(role) or token for role, token in roles.items()}
        roles = {
            role: token["content"] if isinstance(token, dict) else token for role, token in named.items()
        }
        tidy = bool(settings.get("clean_up_tokenization_spaces")) and "merges" not in definition["model"]
        length = settings.get("model_max_length")
        length = (
            length if type(length) is int and length < 10**6 else None
        )  # transformers writes 1e30 for none
        return cls(definition, roles, tidy_spaces=tidy, sentencepiece=pieces, max_length=length)

    def save(self, folder: Path, max_length: int | None = None) -> None:
        """Writes files that `load` and transformers' `AutoTokenizer` both open."""
        write_file(folder / _DEFINITION, self._definition)
        if self._sentencepiece is not None:
            write_file(folder / _SENTENCEPIECE, self._sentencepiece)
        # T5Tokenizer would rebuild the pipeline without byte fallback or line breaks.
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": self._tidy_spaces,
            "split_special_tokens": True,
            **self._roles,
        }
        write_json(folder / _SETTINGS, settings | ({"model_max_length": max_length} if max_length else {}))

    @functools.cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    @functools.cached_property
    def rows_needed(self) -> int:
        """The embedding rows that text can reach. Some models have none for their last sentinels."""
        reachable = set(self._tokenizer.get_vocab().values()) - self._special_ids
        return max(*reachable, self.eos_id, self.pad_id) + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._definition.encode()).hexdigest()

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, without an end token."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Streams what `encode` gives, working on all cores."""
        texts = iter(texts)
        while chunk := list(itertools.islice(texts, 256)):
            yield from (one.ids for one in self._tokenizer.encode_batch_fast(chunk, add_special_tokens=False))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""
        text = self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)
        for spaced, tight in _TIDYING if self._tidy_spaces else ():
            text = text.replace(spaced, tight)
        return text


def _guarded_pre_tokenizer(definition: dict[str, Any], special: Iterable[str]) -> dict[str, Any] | None:
    """Adds a word boundary inside any spelling of a reserved piece.

    Unlike SentencePiece, the Unigram model of `tokenizers` matches control and byte pieces in plain
    text, which would turn the characters `</s>` into an end token and `<0x41>` into "A".
    """
    existing = definition.get("pre_tokenizer")
    if "merges" in definition["model"]:
        return existing
    tails = [re.escape(token[1:]) for token in sorted(special) if token.startswith("<")]
    pattern = f"<(?={'|'.join([*tails, '0x[0-9A-F]{2}>'])})"
    guard = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    steps = existing.get("pretokenizers", [existing]) if existing else []
    return {"type": "Sequence", "pretokenizers": steps if guard in steps else [*steps, guard]}


def _end_token_template(token: str, token_id: int) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": token, "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [first, end],
        "pair": [first, end, second, end],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def _split_at_white_space(definition: dict[str, Any]) -> dict[str, Any]:
    """Drops white space at the ends of a text, as SentencePiece and T5Tokenizer do and some files do not."""
    existing = definition.get("pre_tokenizer") or {}
    if existing.get("type") != "Metaspace" or definition["model"].get("byte_fallback"):
        return definition
    steps = [{"type": "WhitespaceSplit"}, existing]
    return definition | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _with_added_tokens(
    definition: dict[str, Any], settings: dict[str, Any], added: dict[str, int], folder: Path
) -> dict[str, Any]:
    """Appends the tokens that a folder lists beside its SentencePiece model."""
    tokens = {token_id: {"content": content} for content, token_id in added.items()}
    tokens |= {int(token_id): token for token_id, token in settings.get("added_tokens_decoder", {}).items()}
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    for token_id, token in sorted(tokens.items()):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise UserError(
                f"{folder}: the token {token['content']} cannot take id {token_id}; add a {_DEFINITION}."
            )
    return definition | {"added_tokens": json.loads(tokenizer.to_str())["added_tokens"]}
