"""Reads a Hugging Face folder's tokenizer files, and adds what transformers' classes know by heart."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from t5x_ru.errors import UserError
from t5x_ru.storage import read_json
from t5x_ru.text import sentencepiece_format, wordpiece
from t5x_ru.text.conventions import Conventions
from t5x_ru.text.languages import CODES, Languages

Definition = dict[str, Any]  # the content of a tokenizer.json

DEFINITION_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
_BPE_FILES = ("vocab.json", "merges.txt")
_ROLES_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
FILES = (
    DEFINITION_FILE,
    SETTINGS_FILE,
    *SENTENCEPIECE_FILES,
    *_BPE_FILES,
    wordpiece.FILE,
    _ROLES_FILE,
    _ADDED_FILE,
)
OWN_SETTINGS = "t5x_ru"  # a key in the files of transformers, for what they have no place for

_USUAL_ROLES = {
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "mask_token": "<mask>",
}
_PEGASUS_ROLES = {"mask_token": "<mask_2>", "mask_token_sent": "<mask_1>"}
_BERT_NAMES = {"bos_token": "cls_token", "eos_token": "sep_token"}
# Classes that frame a text in their own way, whatever the file says: the roles before it and after it.
_TEMPLATES = {
    **dict.fromkeys(["T5Tokenizer", "MT5Tokenizer", "PegasusTokenizer"], ((), ("eos_token",))),
    **dict.fromkeys(["BartTokenizer", "RobertaTokenizer", "BertTokenizer"], (("bos_token",), ("eos_token",))),
}


@dataclasses.dataclass(frozen=True)
class TokenizerSpec:
    definition: Definition
    roles: dict[str, str]  # special tokens, by transformers' name for each
    template: tuple[list[str], list[str]]  # the tokens before and after a text
    languages: Languages | None = None  # these bring a template of their own
    tidy_spaces: bool = False
    max_length: int | None = None  # of an input
    sentencepiece: dict[str, bytes] = dataclasses.field(default_factory=dict)  # files to hand on, by name
    conventions: Conventions = Conventions()


def read_file(content: bytes, name: str) -> TokenizerSpec:
    """What `t5x-ru vocab train` writes: a SentencePiece model, or the definition of a word vocabulary."""
    if not content.startswith(b"{"):
        return read_sentencepiece(content, name)
    try:
        definition = json.loads(content)
        token_ids(definition)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{name} is not a vocabulary; make one with `t5x-ru vocab train`.") from None
    return TokenizerSpec(definition, _USUAL_ROLES, ([], [_USUAL_ROLES["eos_token"]]))


def read_sentencepiece(content: bytes, name: str) -> TokenizerSpec:
    proto = sentencepiece_format.parse(content, name)
    roles = _USUAL_ROLES | sentencepiece_format.roles_of(proto)
    definition = sentencepiece_format.convert(proto)
    return TokenizerSpec(
        definition, roles, ([], [roles["eos_token"]]), sentencepiece={SENTENCEPIECE_FILES[0]: content}
    )


def read_folder(
    folder: Path, usual_class: str = "", model_ids: Mapping[str, int] | None = None
) -> TokenizerSpec:
    """`usual_class` serves if the files name none. `model_ids` are the model's special ids, by role."""
    settings = _optional(folder / _ROLES_FILE) | _optional(folder / SETTINGS_FILE)
    kind = str(settings.get("tokenizer_class") or usual_class).removesuffix("Fast")
    pieces = {name: (folder / name).read_bytes() for name in SENTENCEPIECE_FILES if (folder / name).is_file()}
    roles = _USUAL_ROLES | (_PEGASUS_ROLES if kind == "PegasusTokenizer" else {})
    if "BertTokenizer" in (kind, usual_class):  # its texts begin and end with tokens of other names
        settings |= {ours: settings[theirs] for ours, theirs in _BERT_NAMES.items() if settings.get(theirs)}
        roles = wordpiece.ROLES | {role: _content(settings[role]) for role in roles if settings.get(role)}
    if kind == "BertTokenizer":
        definition = _from_wordpiece(folder, roles["unk_token"], settings)
    elif (folder / DEFINITION_FILE).is_file():
        definition = _from_definition(folder / DEFINITION_FILE, kind)
    elif pieces:
        name, content = next(iter(pieces.items()))
        proto = sentencepiece_format.parse(content, str(folder / name))
        roles |= sentencepiece_format.roles_of(proto)
        definition, kind = _from_sentencepiece(proto, kind, roles | settings), kind or "T5Tokenizer"
    elif all((folder / name).is_file() for name in _BPE_FILES):
        definition = _from_merges(folder, bool(settings.get("add_prefix_space")))
    else:
        raise UserError(
            f"{folder} has no {DEFINITION_FILE}, SentencePiece model or {' and '.join(_BPE_FILES)}; "
            "add the tokenizer files."
        )
    definition = _with_added_tokens(definition, settings, folder)
    ids = token_ids(definition)
    named = {role: _content(settings.get(role)) for role in roles}
    roles = roles | {role: token for role, token in named.items() if token in ids}

    if kind in _TEMPLATES:
        before, after = ([roles[role] for role in side] for side in _TEMPLATES[kind])
    else:
        before, after = _template_of(definition)
    # A tokenizer made for GPT-2, as FRED-T5's is, knows nothing of the model's end token or padding.
    spellings = {index: token for token, index in ids.items()}
    for role, index in (model_ids or {}).items():
        if index in spellings and (
            roles[role] not in ids or (role == "eos_token" and not after and kind not in CODES)
        ):
            roles[role] = spellings[index]

    listed = [settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")]
    special = [
        *roles.values(),
        *CODES.get(kind, []),
        *(_content(token) for group in listed for token in group),
    ]
    definition = _with_special(definition, ids, special)
    if kind == "PegasusTokenizer":
        definition = _with_line_breaks(definition)
    length = settings.get("model_max_length")
    return TokenizerSpec(
        definition,
        roles,
        (before, after),
        Languages(kind, settings.get("src_lang"), settings.get("tgt_lang")) if kind in CODES else None,
        tidy_spaces=bool(settings.get("clean_up_tokenization_spaces"))
        and "merges" not in definition["model"],
        max_length=length
        if type(length) is int and length < 10**6
        else None,  # transformers writes 1e30 for none
        sentencepiece=pieces,
        conventions=Conventions(**settings.get(OWN_SETTINGS, {})),
    )


def token_ids(definition: Definition) -> dict[str, int]:
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in definition["added_tokens"]}


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _from_definition(path: Path, kind: str) -> Definition:
    definition = read_json(path)
    if "added_tokens" not in definition or "vocab" not in definition.get("model", {}):
        raise UserError(f"{path} is not a tokenizer; restore it from a good copy.")
    splitter = definition.get("pre_tokenizer") or {}
    if (
        kind.endswith("T5Tokenizer")
        and splitter.get("type") == "Metaspace"
        and not definition["model"].get("byte_fallback")
    ):
        # SentencePiece and this class drop white space at the ends of a text, and some files do not.
        definition["pre_tokenizer"] = {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, splitter],
        }
    return definition


def _from_sentencepiece(proto: Any, kind: str, settings: dict[str, Any]) -> Definition:
    if kind in CODES:  # fairseq's four come first, in place of SentencePiece's three
        first = [_content(settings[role]) for role in ("bos_token", "pad_token", "eos_token", "unk_token")]
        sentencepiece_format.rearrange(proto, first, 3, [*CODES[kind], _content(settings["mask_token"])])
    elif kind == "PegasusTokenizer":
        offset = settings.get("offset", 103)
        masks = [_content(settings[role]) for role in ("mask_token_sent", "mask_token") if settings[role]]
        reserved = [*masks, *(f"<unk_{number}>" for number in range(2, offset + 2))][:offset]
        sentencepiece_format.rearrange(
            proto, [_content(settings["pad_token"]), _content(settings["eos_token"]), *reserved], 2, []
        )
    else:
        return sentencepiece_format.convert(
            proto, settings.get("extra_ids", sentencepiece_format.SENTINEL_COUNT)
        )
    return sentencepiece_format.convert(proto, extra_ids=0)


def _from_wordpiece(folder: Path, unknown: str, settings: dict[str, Any]) -> Definition:
    if (folder / DEFINITION_FILE).is_file():
        given = _from_definition(folder / DEFINITION_FILE, "")
        return wordpiece.define(given["model"]["vocab"], unknown, settings) | {
            "added_tokens": given["added_tokens"]
        }
    if not (folder / wordpiece.FILE).is_file():
        raise UserError(f"{folder} has no {DEFINITION_FILE} or {wordpiece.FILE}; add the tokenizer files.")
    return wordpiece.define(models.WordPiece.read_file(str(folder / wordpiece.FILE)), unknown, settings)


def _from_merges(folder: Path, add_prefix_space: bool) -> Definition:
    try:
        tokenizer = Tokenizer(models.BPE.from_file(*(str(folder / name) for name in _BPE_FILES)))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{folder}: {' and '.join(_BPE_FILES)} cannot be read ({error}); fetch them again."
        ) from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return json.loads(tokenizer.to_str())


def _template_of(definition: Definition) -> tuple[list[str], list[str]]:
    """What the file's own post-processor puts around a text, found by trying it."""
    probe = {"type": "WordLevel", "vocab": {"text": 0}, "unk_token": "text"}
    tokenizer = Tokenizer.from_str(
        json.dumps({"model": probe, "post_processor": definition.get("post_processor")})
    )
    tokens = tokenizer.encode("text").tokens
    return tokens[: tokens.index("text")], tokens[tokens.index("text") + 1 :]


def _entry(index: int, content: str, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    return {"id": index, "content": content, **flags, "normalized": not special, "special": special}


def _with_added_tokens(definition: Definition, settings: dict[str, Any], folder: Path) -> Definition:
    """Appends the tokens that the folder lists beside its main file."""
    listed = {index: {"content": content} for content, index in _optional(folder / _ADDED_FILE).items()}
    listed |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    ids, added = token_ids(definition), {token["id"]: token for token in definition["added_tokens"]}
    free = max(ids.values()) + 1
    for index, token in sorted(listed.items()):
        if ids.get(token["content"], free) != index:
            raise UserError(
                f"{folder}: the token {token['content']} cannot take id {index}; check the tokenizer files."
            )
        free = max(free, index + 1)
        entry = _entry(index, token["content"], bool(token.get("special")))
        added.setdefault(index, entry | {key: token[key] for key in entry.keys() & token.keys()})
    return definition | {"added_tokens": [added[index] for index in sorted(added)]}


def _with_special(definition: Definition, ids: dict[str, int], tokens: Iterable[str]) -> Definition:
    added = {token["id"]: token for token in definition["added_tokens"]}
    for token in ids.keys() & tokens:
        added[ids[token]] = added.get(ids[token], _entry(ids[token], token, True)) | {"special": True}
    return definition | {"added_tokens": [added[index] for index in sorted(added)]}


def _with_line_breaks(definition: Definition) -> Definition:
    """PEGASUS writes a line break as `<n>`."""
    steps = [definition["decoder"], {"type": "Replace", "pattern": {"String": "<n>"}, "content": "\n"}]
    return definition | {"decoder": {"type": "Sequence", "decoders": steps}}
